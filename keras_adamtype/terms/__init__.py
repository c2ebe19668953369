"""`TermsLogger`: logs an optimizer's convergence terms to TensorBoard.

The optimizer sums the terms on the device, inside its own update. From there:

1. `logger.py` is the Keras callback. For each `fit` it opens a `session.py`, which
   finds the optimizers and gives each one a `Run`.
2. `reader.py` switches measuring on, and reads the sums and the trace of the updates.
3. `run.py` reads them every hundred updates or so, and makes a `Point` of them.
4. `noise.py` measures the noise in the loss, and `forecast.py` makes the `Outlook`.
5. `status.py` says what the trend of the sums means, by `trends.py` and `history.py`.
6. `log.py` decides what to write. `charts.py` and `layer_charts.py` name the tags.

`resuming.py` lets a run go on in a later `fit` or process. `observer.py` is the one
interface through which `ConvergenceMonitor` adds its diagnosis. Nothing here calls the
model or reads its data.
"""
