"""A file for each built-in kind, with a check of the same name.

Its docstring becomes its row in `docs/findings.md`. `checks/order.py` ranks it.
"""
