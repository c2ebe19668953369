"""Short runs that are undone afterwards, and the learning rate that they point to."""
