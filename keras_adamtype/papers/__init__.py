"""Faw et al.'s assumptions, measured on a real run.

`assumption_probe.py` is the callback that takes the measurements, and `assumptions.py`
fits the constants to them, with no back end.
"""
