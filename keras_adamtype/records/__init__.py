"""Logged points as plain data, and the files that hold them. Loads no back end."""
