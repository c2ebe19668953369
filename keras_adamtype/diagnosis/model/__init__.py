"""The one way to touch a user's model: its batches, its state, and passes over it."""
