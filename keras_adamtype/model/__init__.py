"""The one way to touch a user's model: its Batches, its State, a ForwardPass and a Step."""
