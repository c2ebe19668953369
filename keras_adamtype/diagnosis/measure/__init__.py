"""Measures the data, the outputs and the layers of a model. It judges nothing."""
