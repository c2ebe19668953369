"""Run each program through the README's lines, and fail if any goes wrong."""

import contextlib
import io
import sys
import tempfile
import warnings

import keras
from tabulate import tabulate

from keras_adamtype import AMSGrad, ConvergenceMonitor, find_learning_rate, preflight
from keras_adamtype.backend.loss_observer import loss_name
from suite.programs import own_steps, plain

PROGRAMS = plain.PROGRAMS | own_steps.PROGRAMS


def _auto(*_, **options):
    return AMSGrad("auto", **options)


def run(name, is_auto):
    keras.utils.set_random_seed(0)
    model, data = PROGRAMS[name](_auto if is_auto else AMSGrad)
    before = [f.kind for f in preflight(model, **data) if not f.is_hint]
    rate = "auto" if is_auto else "refused: two optimizers"
    if not (is_auto or name == "gan"):
        found = find_learning_rate(model, **data, verbose=0)
        found.apply(model)
        rate = found.learning_rate
    monitor = ConvergenceMonitor(name, recover=True)
    logs = model.fit(**data, verbose=0, callbacks=[monitor]).history
    losses = logs[loss_name(model, logs, None)]
    problems = before + [f.kind for f in monitor.diagnosis.findings]
    is_sound = monitor.diagnosis.examined and not (problems or monitor.recoveries)
    outcome = f"{losses[0]:.3g} to {losses[-1]:.3g}"
    return [rate, outcome, ", ".join(problems), len(monitor.recoveries)], is_sound


def main(args):
    rows = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in args.only or PROGRAMS:
            with (
                warnings.catch_warnings(record=True, action="always") as caught,
                contextlib.redirect_stdout(io.StringIO()),
            ):
                row, is_sound = run(name, args.auto)
            faults = {str(w.message) for w in caught if "could not" in str(w.message)}
            rows.append([name, *row, "ok" if is_sound and not faults else "FAILED"])
            print(*rows[-1], *faults, flush=True)
    header = ["Program", "Rate", "Loss by epoch", "Problems", "Recoveries", ""]
    print(tabulate(rows, header, "github"))
    sys.exit(any(row[-1] != "ok" for row in rows))
