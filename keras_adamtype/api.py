"""The public names that need Keras. `keras_adamtype` serves them on first use."""

# ruff: noqa: F401
from keras_adamtype.monitor.callback import ConvergenceMonitor
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.checking import check_rule
from keras_adamtype.optimizers.conversion import from_keras
from keras_adamtype.optimizers.rules import (
    ADOPT,
    SGD,
    AdaFom,
    AdaGrad,
    AdaGradMomentum,
    AdaGradNorm,
    Adam,
    Adamax,
    AMSGrad,
    ClippedSGD,
    HeavyBall,
    NormalizedSGD,
    NosAdam,
    Padam,
    RMSProp,
)
from keras_adamtype.probe.callback import AssumptionProbe
from keras_adamtype.sampling import cyclic_batches, iid_batches
