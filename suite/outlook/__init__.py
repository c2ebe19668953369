"""Judges the outlook by what happens: each run is forked, and one branch decayed."""
