"""Adam-type optimizers for Keras 3, and the terms that govern their convergence."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from keras_adamtype.api import *  # noqa: F403
    from keras_adamtype.diagnosis.status import Diagnosis, diagnose

__all__ = [  # noqa: F405
    "SGD",
    "AMSGrad",
    "AdaFom",
    "AdaGrad",
    "AdaGradMomentum",
    "AdaGradNorm",
    "Adam",
    "AssumptionProbe",
    "ClippedSGD",
    "ConvergenceMonitor",
    "Diagnosis",
    "GeneralizedAdam",
    "HeavyBall",
    "NormalizedSGD",
    "NosAdam",
    "Padam",
    "RMSProp",
    "check_rule",
    "cyclic_batches",
    "diagnose",
    "from_keras",
    "iid_batches",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that reading logs does not start a back end.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("Diagnosis", "diagnose"):
        module = importlib.import_module("keras_adamtype.diagnosis.status")
        return getattr(module, name)
    importlib.import_module("keras")
    return getattr(importlib.import_module("keras_adamtype.api"), name)


def __dir__() -> list[str]:
    return __all__


def _register_optimizers(keras: Any) -> None:
    importlib.import_module("keras_adamtype.optimizers")


# `import keras_adamtype` is then enough for `load_model`, before or after Keras.
wrapt.register_post_import_hook(_register_optimizers, "keras")
