"""What is logged, as plain data, and the files that hold it. It loads no back end.

- `format_1.py` lays out an optimizer's stored variables.
- `updates.py` holds a stretch of updates, as it comes from the device.
- `point.py` holds what a run records at one step.
- `events.py` writes and reads TensorBoard's event files, which hold the charts and the
  points. `event_log.py` does that writing in a thread, so as not to stall training.
- `folders.py` gives each run a folder, and `lineage.py` finds the one it continues.
- `markup.py` escapes users' text for Markdown and HTML.
"""
