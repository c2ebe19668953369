"""The studies of the rate finder (`finder.py`) and of the rate "auto" (`auto.py`).

`training.py` trains a problem at given learning rates. The other modules hold problems.
"""
