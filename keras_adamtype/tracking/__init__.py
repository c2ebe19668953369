"""What is measured inside an update: the signals, and their sums."""
