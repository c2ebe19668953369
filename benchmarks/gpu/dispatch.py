"""The table for PyTorch: the operations that one update dispatches off the CPU."""

import math
import tempfile

import keras
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keras_adamtype
from benchmarks.gpu.models import RULES
from keras_adamtype.backend import platform

MOST, MOST_MONITORED = 3, 6
# Those of 16 blocks, each of two Dense layers.
SHAPES = [(512, 1024), (1024,), (1024, 512), (512,)] * 16


class _Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.__name__)
        return operation(*args, **kwargs or {})


def waits(names):
    """Return how many of them bring a number to the host."""
    return names.count("_local_scalar_dense.default")


def dispatched(optimizer, is_monitored=False):
    """Return those of a second update. Views count too, though they launch nothing."""
    weights = [keras.Variable(torch.randn(shape)) for shape in SHAPES]
    gradients = [torch.randn_like(weight.value) for weight in weights]
    optimizer.build(weights)
    with (
        platform.pretending("gpu"),
        torch.no_grad(),
        tempfile.TemporaryDirectory() as folder,
    ):
        monitor = keras_adamtype.ConvergenceMonitor(
            folder, optimizer=optimizer, verbose=False
        )
        with monitor if is_monitored else torch.no_grad():
            optimizer.apply(gradients, weights)
            with _Log() as log:
                optimizer.apply(gradients, weights)
    return log.names


def table(rules):
    peer = dispatched(keras.optimizers.Adam(amsgrad=True))
    counts = {
        "Keras": peer,
        "Keras, monitored": dispatched(keras.optimizers.Adam(amsgrad=True), True),
        'AMSGrad, "auto"': dispatched(keras_adamtype.AMSGrad("auto", total_steps=9)),
        "AMSGrad, guard": dispatched(keras_adamtype.AMSGrad(guard=True)),
        "AMSGrad, 16-bit state": dispatched(
            keras_adamtype.AMSGrad(state_dtype="bfloat16")
        ),
    }
    bounds = {}
    for name in dict.fromkeys(["AMSGrad", *(rules or RULES)]):
        for suffix, most in ("", MOST), (", monitored", MOST_MONITORED):
            counts[name + suffix] = dispatched(
                getattr(keras_adamtype, name)(), bool(suffix)
            )
            # SOAP multiplies each kernel by its own bases.
            if name != "SOAP":
                bounds[name + suffix] = most * len(peer)
    return [
        {
            "Step": name,
            "Operations": len(names),
            "Over Keras'": round(len(names) / len(peer), 2),
            "Waits": waits(names),
            "Past the bound": "operations" * (len(names) > bounds.get(name, math.inf)),
        }
        for name, names in counts.items()
    ]
