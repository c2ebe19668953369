"""The help and the allowed range of the optimizers' arguments.

Their types are in `signatures.py`.
"""

import inspect
import numbers
import textwrap
from typing import Any

from keras_adamtype import ensure
from keras_adamtype.optimizers import multipliers

_HELP = {
    "learning_rate": "A number, a `LearningRateSchedule`, or a callable without "
    'arguments. With `"auto"`, a rule that divides each coordinate by the size of its '
    "gradient chooses the rate and its decay.",
    "total_steps": 'The batches in the whole run, for `"auto"` where `fit` cannot say.',
    "rate_scale": 'A factor for the rate that `"auto"` chooses.',
    "rate_multipliers": 'Factors on the rate, such as `{"backbone/": 0.1}`. A variable '
    "gets that of the first regular expression that is found in its path.",
    "beta_1": "The decay of the momentum m, in [0, 1): a number, a schedule or a "
    "callable. At 0, no m is stored.",
    "beta_2": "The decay of the average v of g², in [0, 1).",
    "epsilon": "The ε of the formula above, which keeps D from 0.",
    "root_epsilon": "Added to v under the root, where Keras' RMSprop has its ε.",
    "bias_correction": "Whether c = √(1 − β2^t)/(1 − Πβ1), as in Keras, instead of "
    "the c = 1 that Chen's theorems cover.",
    "initial_accumulator_value": "Added to the sum of g², as in Keras.",
    "sum_gradients": "Whether D = 1 − β1, which turns the average into the decaying "
    "sum that Keras and PyTorch use as momentum.",
    "amsgrad": "Whether D uses the largest v so far.",
    "rho": "The decay of the average v of g², in [0, 1).",
    "momentum": "The decay of the sum of g/D that makes the step, in [0, 1).",
    "centered": "Whether to subtract the squared average of g from v in D.",
    "power": "Half the exponent of D, in [0, 0.5].",
    "gamma": "The γ of the formula above, at least 0.",
    "b0": "D before the first gradient.",
    "precondition_frequency": "The updates between two renewals of Q_L and Q_R.",
    "max_precondition_dim": "The longest side of a kernel that is rotated. A side of "
    "length n takes 2n² floats.",
    "sqrt_decay": "Whether α is `learning_rate`/√t instead of `learning_rate`.",
    "jit_compile": 'Whether to compile the update. `"auto"` uses XLA on TensorFlow, '
    "where it can, and on JAX. Only `True` compiles on PyTorch.",
    "track_terms": "Whether to sum the terms that `terms()` returns. "
    "`TermsLogger` and `ConvergenceMonitor` switch this on by themselves.",
    "nesterov": "Whether to step along β1·m + (1 − β1)·g. Only with momentum.",
    "guard": "Whether to skip non-finite updates, scale down huge gradients, and keep "
    "D from collapsing.",
    "state_dtype": 'The type of the state per parameter. `"bfloat16"` halves it, with '
    "stochastic rounding.",
}
_KERAS_HELP = {
    "weight_decay": "Shrinks the weights by this times `learning_rate` at each "
    "update, as in AdamW.",
    "clipnorm": "The largest norm of each variable's gradient.",
    "global_clipnorm": "The largest norm of all gradients together.",
    "clipvalue": "The largest size of each coordinate of the gradient.",
    "use_ema": "Whether to keep a moving average of the weights, which `fit` ends on.",
    "ema_momentum": "The decay of the weights' moving average.",
    "ema_overwrite_frequency": "How many updates pass before the weights are "
    "overwritten by their average.",
    "loss_scale_factor": "A fixed factor for the loss, divided out of the gradients.",
    "gradient_accumulation_steps": "The number of batches to average for each update.",
    "name": "The name of the optimizer.",
}


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the parameters that an optimizer's constructor and its parents' name.

    Those that only Keras' base class names are left out.
    """
    named: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__:
        if "__init__" in vars(owner) and not owner.__module__.startswith("keras."):
            signature = inspect.signature(vars(owner)["__init__"])
            without_self = list(signature.parameters.values())[1:]
            for p in without_self:
                if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                    named.setdefault(p.name, p)
        if owner.__module__ == "keras_adamtype.optimizers.base":
            break
    return named


def document(cls: type) -> None:
    """Add every argument that `cls` takes to its docstring."""
    named = parameters(cls)
    helps = _HELP | _KERAS_HELP
    entries = [f"{name}={p.default!r}: {helps[name]}" for name, p in named.items()]
    entries += [f"{name}: {helps[name]}" for name in _KERAS_HELP if name not in named]
    lines = [
        textwrap.fill(entry, 80, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for entry in entries
    ]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", *lines])


def checked(name: str, value: Any) -> Any:
    """Return a setting's value in its plain type, or raise if it is out of range."""
    match name:
        case "beta_1" if callable(value):
            return value
        case "beta_1" | "beta_2":
            return ensure.number(name, value, below=1)
        case "epsilon":
            return ensure.number(name, value)
        case "learning_rate" if isinstance(value, numbers.Real):
            return ensure.number(name, value)
        case "rate_multipliers":
            return multipliers.checked(name, value)
        case "ema_momentum":
            return ensure.number(name, value, at_most=1)
        case "sqrt_decay" | "bias_correction" | "track_terms" | "nesterov" | "guard":
            return ensure.flag(name, value)
        case "jit_compile" if not (value == "auto" or isinstance(value, bool)):
            raise ValueError(
                f'`{name}` must be True, False or "auto". Received: {name}={value!r}'
            )
        case "state_dtype" if value not in ("float32", "bfloat16"):
            raise ValueError(
                f'`{name}` must be "float32" or "bfloat16". Received: {name}={value!r}'
            )
        # The remaining settings are switched off by None.
        case _ if value is None:
            return None
        case "weight_decay" | "clipnorm" | "global_clipnorm" | "clipvalue":
            return ensure.number(name, value)
        case "loss_scale_factor":
            return ensure.number(name, value, positive=True)
        case "gradient_accumulation_steps":
            return ensure.integer(name, value, minimum=2)
    return value
