"""Adam-type optimizers for Keras 3, and the terms that govern their convergence."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from keras_adamtype.api import *  # noqa: F403
    from keras_adamtype.diagnosis.finding import Finding, TrainingWarning
    from keras_adamtype.diagnosis.status import Diagnosis, diagnose

__all__ = [  # noqa: F405
    "ADOPT",
    "SGD",
    "AMSGrad",
    "AdaFom",
    "AdaGrad",
    "AdaGradMomentum",
    "AdaGradNorm",
    "Adam",
    "Adamax",
    "AssumptionProbe",
    "ClippedSGD",
    "ConvergenceMonitor",
    "Diagnosis",
    "Finding",
    "GeneralizedAdam",
    "HeavyBall",
    "NormalizedSGD",
    "NosAdam",
    "Padam",
    "RMSProp",
    "TrainingWarning",
    "check_rule",
    "cyclic_batches",
    "diagnose",
    "from_keras",
    "iid_batches",
]
_WITHOUT_KERAS = {
    "Diagnosis": "diagnosis.status",
    "diagnose": "diagnosis.status",
    "Finding": "diagnosis.finding",
    "TrainingWarning": "diagnosis.finding",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that reading logs does not start a back end.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if module := _WITHOUT_KERAS.get(name):
        return getattr(importlib.import_module(f"keras_adamtype.{module}"), name)
    importlib.import_module("keras")
    return getattr(importlib.import_module("keras_adamtype.api"), name)


def __dir__() -> list[str]:
    return __all__


def _register_optimizers(keras: Any) -> None:
    importlib.import_module("keras_adamtype.optimizers")


# `import keras_adamtype` is then enough for `load_model`, before or after Keras.
wrapt.register_post_import_hook(_register_optimizers, "keras")
