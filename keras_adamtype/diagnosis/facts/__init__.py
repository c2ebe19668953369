"""What checks read: the set-up, and the training. Plain data, with no back end."""
