"""The facts that the checks read: plain data, with no back end.

`measure/` fills a `Setup` (`setup.py`) from the model and its data, and adds the scores
of linear probes (`probes.py`) if the run does poorly. Meanwhile the optimizer's updates
are summarized into a `Journal` (`journal.py`). Whenever the checks run, the two are
joined into a `Training` (`training.py`).

Recorded runs store these dataclasses by their class and field names.
"""
