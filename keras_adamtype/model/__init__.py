"""The one way to touch a user's model: its Batches, its State, a Look and a Step."""
