"""Our AMSGrad and its peers, on the back end in use."""

import importlib
from collections.abc import Callable

import keras

from benchmarks.shapes import Shapes
from keras_adamtype import AMSGrad
from keras_adamtype.selftest.timing import Step

BACKEND = keras.backend.backend()
backend = importlib.import_module(f"benchmarks.backends.{BACKEND}")

OPTIMIZERS = {
    "Keras": lambda: keras.optimizers.Adam(amsgrad=True),
    "ours": AMSGrad,
    "ours, tracked": lambda: AMSGrad(track_terms=True),
    "ours, bfloat16 state": lambda: AMSGrad(state_dtype="bfloat16"),
}
# `torch.compile` takes minutes on many variables, so these run on few.
COMPILED = {
    "ours, compiled": lambda: AMSGrad(jit_compile=True),
    "ours, compiled, tracked": lambda: AMSGrad(jit_compile=True, track_terms=True),
}


def amsgrads(compiled: bool = False) -> dict[str, Callable[[Shapes], Step]]:
    optimizers = OPTIMIZERS | (COMPILED if compiled and BACKEND == "torch" else {})
    return backend.PEERS | {
        name: lambda shapes, make=make: backend.update(make(), shapes)
        for name, make in optimizers.items()
    }
