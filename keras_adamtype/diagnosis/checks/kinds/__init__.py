"""One file for each built-in kind of finding, with a check of the same name.

A check's docstring has three lines: what the user sees, why it happens, and a typical
fix. `make docs` turns them into a row of `docs/findings.md`. A new kind also needs a
place in `checks/order.py`.
"""
