"""Train at a rate that is too high, and die as an epoch begins."""

import json
import os
import signal
import sys
from pathlib import Path

import keras

from tests import helpers as h
from tests.diagnosis.recovery.runs import X, Y, fit, model_with, recovering

folder, order, form, last_epoch = sys.argv[1:]


def die(epoch, logs):
    if epoch == int(last_epoch):
        os.kill(os.getpid(), signal.SIGKILL)


monitor = recovering(Path(folder, "logs"))
others = [keras.callbacks.LambdaCallback(on_epoch_begin=die)]
rate = keras.optimizers.schedules.ExponentialDecay(10.0, 40, 0.9)
if form == "scheduler":
    rate = 10.0
    others.append(keras.callbacks.LearningRateScheduler(lambda e: 10 * 0.9**e))
model = model_with(keras.optimizers.SGD(rate), False)
pair = [monitor, keras.callbacks.BackupAndRestore(f"{folder}/backup")]
fit(model, X, Y, *pair[:: int(order)], *others, epochs=4)
result = {
    "now": len(monitor.recoveries),
    "ever": len(monitor.diagnosis.recoveries),
    "folder": monitor.run_dir.name,
    "weights": h.flat(model.weights).tolist(),
}
print(json.dumps(result))
