"""`check_rule`: whether a custom rule gives one result, however it is run."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import xla
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.interface import frozen_copy

_SMALL = [(4, 3)] * 3 + [(3,)] * 3
_LARGE = [(xla.BLOCK // 500, 1001)]
_UPDATES = 4
# Of the distance moved: a step that is wrong shows as far more, rounding as far less.
_TOLERANCE = 1e-3

Make = Callable[..., GeneralizedAdam]


def check_rule(rule: type[GeneralizedAdam], **arguments: Any) -> dict[str, str]:
    """Check that a rule trains alike blocked, stacked, compiled, saved and sparse.

    Each way is compared with running it eagerly on whole variables, in weights and
    terms, on the back end in use.

    Args:
        rule: A subclass of `GeneralizedAdam`.
        **arguments: For its constructor. Choose values other than the defaults, so
            that one which saving loses shows.

    Returns:
        What each check found, by its name.

    Raises:
        AssertionError: Naming every check that failed.
    """
    if not (isinstance(rule, type) and issubclass(rule, GeneralizedAdam)):
        raise ValueError(
            f"`rule` must be a subclass of GeneralizedAdam. Received: rule={rule!r}"
        )

    def make(jit_compile: bool | str = False, whole: bool = False) -> GeneralizedAdam:
        optimizer = rule(**arguments)
        optimizer.jit_compile, optimizer.track_terms = jit_compile, True
        if whole:
            optimizer.elementwise = False
        return optimizer

    def compare(shapes: list[Any], jit_compile: bool | str) -> str | None:
        expected = _train(make(whole=True), shapes)
        return _difference(_train(make(jit_compile), shapes), expected)

    checks = {
        "blocked": lambda: compare(_LARGE, "auto"),
        "stacked": lambda: compare(_SMALL, False),
        "compiled": lambda: compare(_SMALL[2:4], True),
        "saved": lambda: _after_loading(make),
        "sparse": lambda: _under_a_zero_gradient(make()),
    }
    failures = {}
    for name, check in checks.items():
        try:
            if problem := check():
                failures[name] = problem
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    if failures:
        lines = [f"{name}: {problem}" for name, problem in failures.items()]
        raise AssertionError("\n".join([f"{rule.__name__} fails when it is", *lines]))
    results = dict.fromkeys(checks, "the same result")
    if not frozen_copy(make()).elementwise:
        never = "never: it is not elementwise, so it gets whole variables, more slowly"
        results |= dict.fromkeys(("blocked", "stacked", "sparse"), never)
    return results


def _train(optimizer: Any, shapes: list[Any]) -> dict[str, np.ndarray]:
    return _go_on(optimizer, [keras.Variable(np.zeros(s, "float32")) for s in shapes])


def _go_on(optimizer: Any, weights: list[Any]) -> dict[str, np.ndarray]:
    random, start = np.random.default_rng(0), _flat(weights)
    for _ in range(_UPDATES * (optimizer.gradient_accumulation_steps or 1)):
        # Sizes differ along and between variables, so that no mean is that of a part.
        gradients = [
            np.sort(random.lognormal(random.normal(), size=v.shape), None)
            .reshape(v.shape)
            .astype("float32")
            for v in weights
        ]
        optimizer.apply([*map(keras.ops.convert_to_tensor, gradients)], weights)
    terms = {name: np.array(x) for name, x in optimizer.terms().items()}
    return {"the steps": _flat(weights) - start, **terms}


def _flat(variables: list[Any]) -> np.ndarray:
    return np.concatenate([keras.ops.convert_to_numpy(v).ravel() for v in variables])


def _difference(actual: dict[str, Any], expected: dict[str, Any]) -> str | None:
    for name, x in expected.items():
        if not np.isfinite(x).all():
            return f"{name} came out as NaN or infinite"
        # A stepsize that only rounding changes has an oscillation of no meaning.
        floor = expected["stepsize_min"] if "oscillation" in name else 1e-30
        error = np.abs(actual[name] - x).max() / (np.abs(x).max() + floor)
        if not error <= _TOLERANCE:
            return f"{name} changed by {error:.2g} of the size"
    return None


def _after_loading(make: Make) -> str | None:
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(make(), "mse", jit_compile=False)
    _go_on(model.optimizer, model.trainable_variables)
    rule = type(model.optimizer)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        loaded = keras.saving.load_model(
            Path(folder, "model.keras"), {keras.saving.get_registered_name(rule): rule}
        )
    return _difference(
        *(_go_on(m.optimizer, m.trainable_variables) for m in (loaded, model))
    )


def _under_a_zero_gradient(optimizer: GeneralizedAdam) -> str | None:
    if optimizer.state_decays or not optimizer.coordinate_state:
        return None
    names, one = optimizer.coordinate_state, keras.ops.ones((2, 2))
    state = dict.fromkeys(optimizer.shared_state, one[0, 0]) | dict.fromkeys(names, one)
    new = frozen_copy(optimizer).update_state(state, 0 * one, 2 * one[0, 0])
    if (_flat([*new.values()]) != 1).any():
        return "`state_decays` is False, but a zero gradient changes the state"
    return None
