"""One of two ranks under DDP, of which only the second has a fault in its data."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from keras_adamtype import ConvergenceMonitor, cyclic_batches
from keras_adamtype.diagnosis.recovery import callback
from tests import helpers as h

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
torch.distributed.init_process_group(
    "gloo", f"file://{folder}/meeting", rank=rank, world_size=2
)


def train(name, x, y, rate=0.05, **options):
    model = h.small_model(h.make("Adam", False, learning_rate=rate))
    monitor = ConvergenceMonitor(folder / name, verbose=False, **options)
    model.fit(cyclic_batches(x, y, 4), epochs=2, verbose=0, callbacks=[monitor])
    return [int(model.optimizer.iterations.numpy()), *h.flat(model.weights).tolist()]


x, y = h.regression_data(256)
stopped = train("stopped", x * (1 - rank), y, stop_on="bad_inputs")
if rank:
    fault = mock.patch.object(callback, "is_near_best", side_effect=MemoryError)
    with fault, pytest.warns(RuntimeWarning, match="could not recover"):
        failed = train("failed", x, y, recover=True)
else:
    failed = train("failed", x, y, recover=True)
y[150] *= math.nan if rank else 1
recovered = train("recovered", x, y, "auto", recover=True)
print(json.dumps({"stopped": stopped, "failed": failed, "recovered": recovered}))
