"""A program that uses what the manual of release 0.1.0 shows, and lists what it got.

`tests/data/releases/0.1.0/program.json` is its output with that release.
"""

import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_adamtype
from keras_adamtype import (
    AMSGrad,
    AssumptionProbe,
    ConvergenceMonitor,
    TrainingWarning,
    cyclic_batches,
    diagnose,
    from_keras,
)
from tests.logs import Logs
from tests.stored import runs


def run(folder):
    x, y = runs.data()
    model = runs.new_model("Adam")
    model.compile(from_keras("adamw", guard=True), "mse")
    monitor = ConvergenceMonitor(
        log_dir=folder, update_freq=20, verbose=False, add_to_logs=True
    )
    probe = AssumptionProbe(x, y, 4, folder, 20)
    history = model.fit(
        cyclic_batches(x, y, 4), epochs=10, verbose=0, callbacks=[monitor, probe]
    )
    got = {
        "names": sorted(keras_adamtype.__all__),
        "tags": sorted(Logs(folder).tags | Logs(folder / "probe").tags),
        "history": sorted(history.history),
        "terms": sorted(model.optimizer.terms()),
        "guard": sorted(model.optimizer.guard_counts()),
        "diagnosis": sorted(vars(pickle.loads(pickle.dumps(monitor)).diagnosis)),
        "figures": sorted(diagnose(monitor.history).figures),
    }

    model.compile("adam", "mse")
    monitor = ConvergenceMonitor(folder, stop_on=["non_finite"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(x, y * np.nan, 4, 50, verbose=0, callbacks=[monitor])
    finding = monitor.diagnosis.findings[-1]
    got["finding"] = [finding.kind, finding.step, *sorted(vars(finding))]
    got["failed"] = [
        monitor.run_dir.name,
        model.stop_training,
        any(w.category is TrainingWarning for w in caught),
        *sorted(Logs(monitor.run_dir).tags),
    ]

    weights, optimizer = [keras.Variable(np.ones((2, 2), "float32"))], AMSGrad()
    with ConvergenceMonitor(folder, 2, optimizer=optimizer) as monitor:
        for _ in range(4):
            optimizer.apply([keras.ops.ones((2, 2))], weights)
            monitor.step(loss=1.0)
    got["loop"] = [monitor.run_dir.name, *Logs(monitor.run_dir).steps()]

    command = [Path(sys.executable).with_name("keras-adamtype"), "report", folder]
    reports = json.loads(subprocess.check_output([*command, "--json"]))
    got["report"] = [*sorted(reports[0]), *(each["optimizer"] for each in reports)]
    return got


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(Path(sys.argv[1])), indent=1) + "\n")
