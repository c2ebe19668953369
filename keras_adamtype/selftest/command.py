"""Compares the optimizers on this device with the reference, and prints a table."""

import functools
import math
import platform
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype.backend import keras_private, xla
from keras_adamtype.backend.active import ops, require_training
from keras_adamtype.diagnosis.monitor import ConvergenceMonitor
from keras_adamtype.optimizers import rules
from keras_adamtype.optimizers.soap import SOAP
from keras_adamtype.selftest.installation import package_version
from keras_adamtype.selftest.reference import ALL_RULES as RULES
from keras_adamtype.selftest.reference import AutoReference, Reference
from keras_adamtype.selftest.soap_reference import SOAP_SETTINGS, SoapReference
from keras_adamtype.selftest.timing import Step, interleave

__all__ = ["RULES", "run"]

_CPU_NOTICE = """
This ran on the CPU, so no GPU or TPU was tested. TensorFlow reaches a TPU only under a
strategy: to test one, run this with KERAS_BACKEND=jax."""
_MAX_ERROR_TEXT = 300  # characters of an exception that fit into the table

# The variables take each path of an update: one is large enough to be cut into blocks,
# three are alike and so are stacked, and one is a scalar.
_SHAPES = [(xla.BLOCK // 500, 501), (7, 3), (7, 3), (7, 3), ()]
_SOAP_SHAPE = 5, 4
_TIMED_SHAPES = [(1024, 1024)] * 8
_UPDATES = 8
_AUTO_UPDATES = 30
# Where each weight has its minimum, in the check of "auto".
_AUTO_MINIMUM = 9

# The error allowed in the weights, as a share of the largest distance moved.
_STEP_TOLERANCE = 1e-4
_BFLOAT16_STEP_TOLERANCE = 2e-2
# The relative error allowed in each convergence term.
_TERM_TOLERANCE = 1e-3
# These are loose, because an accelerator multiplies matrices with fewer digits.
_FIT_TOLERANCE = 1e-2
_MATRIX_PRODUCT_TOLERANCE = 5e-2
# The tolerances grow with the error of the device's exp and pow, up to this relative
# error, to which JAX's own tests hold a TPU.
_MAX_FUNCTION_ERROR = 2e-4
# They grow by these multiples of it: a step compounds several such errors, and the
# terms subtract nearly equal stepsizes.
_STEP_ERROR_GAIN = 10
_TERM_ERROR_GAIN = 50


class Outcome(NamedTuple):
    """Whether a check passed, and what it measured, in words."""

    passed: bool
    measured: str


def run(rules: list[str], timings: dict[str, Callable[[], str]] | None = None) -> int:
    """Run all checks and print their table. Return 1 if any failed, and else 0.

    Args:
        rules: The names of the optimizers to check, from `RULES`.
        timings: Rows to replace the `speed` row: by title, a function that times
            something and returns the text.
    """
    require_training()
    checks: dict[str, Callable[[], Outcome | str]] = {
        **{rule: functools.partial(rule_against_reference, rule) for rule in rules},
        "SOAP": soap_against_reference,
        "the guard": guard_against_reference,
        "bfloat16 state": small_state_against_reference,
        'the rate "auto"': auto_against_reference,
        "monitored fit": monitored_fit,
        **(timings or {"speed": speed}),
    }
    rows = []
    progress = keras.utils.Progbar(len(checks), unit_name="check")
    for name, check in checks.items():
        verdict, measured = _verdict_and_text(check)
        rows.append([name, verdict, measured.replace("|", r"\|")])
        progress.add(1)
    tensor = _tensor_on_default_device()
    print(
        f"\nkeras-adamtype {package_version()}, "
        f"Keras {keras.__version__}, {ops.device_name(tensor)}, "
        f"Python {platform.python_version()}, {platform.platform(terse=True)}\n"
    )
    print(tabulate(rows, ["Check", "Result", "Measured"], "github"))
    if ops.is_on_cpu(tensor):
        print(_CPU_NOTICE)
    return int(any(verdict == "FAILED" for _, verdict, _ in rows))


def _verdict_and_text(check: Callable[[], Outcome | str]) -> tuple[str, str]:
    """Run a check or a timing, and return its two cells. An exception fails it."""
    try:
        result = check()
    except Exception as error:
        one_line = " ".join(f"{type(error).__name__}: {error}".split())
        return "FAILED", one_line[:_MAX_ERROR_TEXT]
    if isinstance(result, str):
        # There is no wrong speed, so a timing gets no verdict.
        return "", result
    return "ok" if result.passed else "FAILED", result.measured


def rule_against_reference(rule: str) -> Outcome:
    """Compare one optimizer's weights and convergence terms with the reference's."""
    step_error, term_error = _errors_against_reference(rule)
    term_tolerance = _TERM_TOLERANCE + _TERM_ERROR_GAIN * _function_error()
    return Outcome(
        step_error <= _step_tolerance() and term_error <= term_tolerance,
        f"error of the steps {step_error:.0e}, of the terms {term_error:.0e}",
    )


def soap_against_reference() -> Outcome:
    """Compare SOAP's weights with the reference's, over three renewals of its bases."""
    optimizer = SOAP(0.05, jit_compile=_jit_compile(), **SOAP_SETTINGS)
    weights = [keras.Variable(np.zeros(_SOAP_SHAPE, "float32"))]
    matrices = [(*_SOAP_SHAPE, True, True)]
    reference = SoapReference(_flatten(weights), matrices, 0.05, **SOAP_SETTINGS)
    for g in np.random.default_rng(0).normal(size=(_UPDATES, *_SOAP_SHAPE)):
        optimizer.apply([keras.ops.convert_to_tensor(g, "float32")], weights)
        reference.step(g.ravel())
    error = np.abs(_flatten(weights) - reference.x).max() / np.abs(reference.x).max()
    is_on_cpu = ops.is_on_cpu(_tensor_on_default_device())
    tolerance = _step_tolerance() if is_on_cpu else _MATRIX_PRODUCT_TOLERANCE
    return Outcome(error <= tolerance, f"error of the steps {error:.0e}")


def guard_against_reference() -> Outcome:
    """Check that a guarded Adam skips a NaN gradient, and otherwise steps as Adam."""
    step_error, _ = _errors_against_reference("Adam", guard=True)
    return Outcome(
        step_error <= _step_tolerance(),
        f"error of the steps {step_error:.0e}, around a NaN gradient",
    )


def small_state_against_reference() -> Outcome:
    """Check that AMSGrad stays near the reference with its state in bfloat16."""
    step_error, _ = _errors_against_reference("AMSGrad", state_dtype="bfloat16")
    return Outcome(
        step_error <= _BFLOAT16_STEP_TOLERANCE, f"error of the steps {step_error:.0e}"
    )


def auto_against_reference() -> Outcome:
    """Check the learning rate "auto" on a distant parabola, where it has to grow."""
    random = np.random.default_rng(0)
    # "auto" samples each variable's coordinates, and the reference reads them all. The
    # two agree if the size divides the sample's, or if all coordinates are alike.
    initial = [np.full((128, 300), 0.1), random.normal(size=(8, 4)), np.zeros(4)]
    weights = [keras.Variable(x.astype("float32")) for x in initial]
    settings = RULES["AMSGrad"]
    optimizer = rules.AMSGrad(
        "auto", total_steps=_AUTO_UPDATES, jit_compile=_jit_compile(), **settings
    )
    optimizer.build(weights)
    keras_private.learning_rate_source(optimizer).plan(trust=1)
    rate = AutoReference(initial, _AUTO_UPDATES, trust=1)
    reference = Reference("AMSGrad", _flatten(weights), rate, **settings)
    for _ in range(_AUTO_UPDATES):
        optimizer.apply([weight - _AUTO_MINIMUM for weight in weights], weights)
        reference.step(reference.x - _AUTO_MINIMUM)
    error = np.abs(_flatten(weights) - reference.x).max() / _AUTO_MINIMUM
    growth = max(rate.distances) / rate.start
    return Outcome(
        error <= _step_tolerance(),
        f"error of the steps {error:.0e}, rate × {growth:.0f}",
    )


def _step_tolerance() -> float:
    return _STEP_TOLERANCE + _STEP_ERROR_GAIN * _function_error()


def _function_error() -> float:
    """Return the relative error of the device's exp, expm1, log and pow, capped."""
    x = np.geomspace(2, 20, 256).astype("float32")
    on_device = keras.ops.convert_to_tensor(x)
    exact = x.astype("float64")
    pairs = [
        (ops.exp(-on_device), np.exp(-exact)),
        (ops.expm1(-1 / on_device), np.expm1(-1 / exact)),
        (ops.log(on_device), np.log(exact)),
        (on_device**0.4, exact**0.4),
    ]
    error = max(np.abs(ops.to_host(result) / true - 1).max() for result, true in pairs)
    return min(_MAX_FUNCTION_ERROR, float(error))


def _tensor_on_default_device() -> Any:
    """Return the result of an operation, which shows where operations are run."""
    return keras.ops.ones(1) + 1


def _jit_compile() -> bool | Literal["auto"]:
    """Return the `jit_compile` with which even a small update is compiled.

    On TensorFlow's CPU, "auto" leaves so small an update alone. On another device, it
    compiles any update if XLA can run there.
    """
    is_tensorflow = keras.backend.backend() == "tensorflow"
    if is_tensorflow and ops.is_on_cpu(_tensor_on_default_device()):
        return True
    return "auto"


def _errors_against_reference(rule: str, **options: Any) -> tuple[float, float]:
    """Give an optimizer and its reference the same random gradients.

    `options` go to the optimizer alone. With `guard=True`, it also gets a NaN gradient.

    Returns:
        The largest error of a weight, over the largest distance moved; and the largest
        relative error of a convergence term.
    """
    settings = {"learning_rate": 0.05, "sqrt_decay": False, **RULES[rule]}
    optimizer = getattr(rules, rule)(
        track_terms=True, jit_compile=_jit_compile(), **settings, **options
    )
    weights = [keras.Variable(np.zeros(shape, "float32")) for shape in _SHAPES]
    reference = Reference(rule, _flatten(weights), **settings)
    random = np.random.default_rng(0)
    for update in range(_UPDATES):
        # The scale jumps about, so that the second moment both rises and falls.
        scale = 3.0 ** random.uniform(-2, 1)
        if optimizer.guard and update == _UPDATES // 2:
            scale = math.nan
        gradients = [
            np.array(scale * random.normal(size=shape), "float32") for shape in _SHAPES
        ]
        optimizer.apply([keras.ops.convert_to_tensor(g) for g in gradients], weights)
        if math.isfinite(scale):
            reference.step(_flatten(gradients))
    distance_moved = np.abs(reference.x).max()
    step_error = np.abs(_flatten(weights) - reference.x).max() / distance_moved
    terms = optimizer.terms()
    term_errors = [
        abs(terms[name] - expected) / (abs(expected) + 1e-12)
        for name, expected in reference.terms.items()
    ]
    return float(step_error), float(np.max(term_errors))


def _flatten(arrays: list[Any]) -> np.ndarray:
    """Return the values of variables or arrays as one NumPy vector."""
    return np.concatenate(
        [np.ravel(ops.to_host(keras.ops.convert_to_tensor(x))) for x in arrays]
    )


def monitored_fit() -> Outcome:
    """Check that the monitor logs the same terms for our AMSGrad and for Keras'."""
    ours = _terms_after_fit(rules.AMSGrad(0.01, beta_2=0.999, epsilon=1e-7))
    theirs = _terms_after_fit(keras.optimizers.Adam(0.01, amsgrad=True))
    compared = "steps", "step_energy", "grad_norm_sq"
    error = max(abs(ours[name] / theirs[name] - 1) for name in compared)
    return Outcome(
        error < _FIT_TOLERANCE,
        f"{ours['steps']} updates, terms within {error:.0e} of Keras' run",
    )


def _terms_after_fit(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Train a small seeded model under the monitor, and return its last point.

    A fault in the monitor, which only warns a user, is raised here.
    """
    x = np.random.default_rng(0).normal(size=(1600, 8)).astype("float32")
    glorot = keras.initializers.GlorotUniform
    layers = [
        keras.layers.Dense(16, "tanh", kernel_initializer=glorot(seed=0)),
        keras.layers.Dense(1, kernel_initializer=glorot(seed=1)),
    ]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile(optimizer, "mse")
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        monitor = ConvergenceMonitor(folder, update_freq=10, verbose=False)
        model.fit(x, np.sin(x[:, :1]), verbose=0, shuffle=False, callbacks=[monitor])
    for warning in caught:
        if "ConvergenceMonitor" in str(warning.message):
            raise RuntimeError(warning.message)
    return dict(monitor.history[-1])


def speed() -> str:
    """Time our AMSGrad's update beside Keras', with and without tracking the terms."""
    last_result = None

    def update_step(optimizer: keras.Optimizer) -> Step:
        weights = [keras.Variable(np.zeros(x, "float32")) for x in _TIMED_SHAPES]
        gradients = [keras.ops.ones(shape) for shape in _TIMED_SHAPES]
        update = ops.updater(optimizer, weights, gradients)

        def step() -> None:
            nonlocal last_result
            last_result = update()

        return step

    steps = {
        "Keras": update_step(keras.optimizers.Adam(amsgrad=True)),
        "ours": update_step(rules.AMSGrad()),
        "tracked": update_step(rules.AMSGrad(track_terms=True)),
    }
    # A device runs asynchronously, and fetching the last result waits for it.
    timings = interleave(steps, seconds=1, wait=lambda: ops.to_host(last_result))
    theirs, ours, tracked = timings.values()
    return (
        f"AMSGrad at 8M parameters over Keras' {theirs.median * 1e3:.3g} ms: "
        f"{ours.over(theirs)}, tracked {tracked.over(theirs)}"
    )
