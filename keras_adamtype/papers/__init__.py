"""Faw et al.'s assumptions, measured on a real run.

`assumption_probe.py` is the callback, which decides when to measure and writes the log.
`probe_set.py` takes each `Measurement`, from gradients on a fixed sample of the data.
`assumptions.py` fits the constants to the measurements, and needs no back end.
"""
