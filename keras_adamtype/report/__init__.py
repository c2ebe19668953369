"""`keras-adamtype report`: compares logged runs, and loads no back end.

`runs.py` finds the runs under a folder and reads them. `formats.py` prints them as
text, JSON or CSV, and `plots.py` draws them.
"""
