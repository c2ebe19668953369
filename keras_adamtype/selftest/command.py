"""Compares the device at hand with the reference, and prints a table."""

import functools
import math
import platform
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype.backend import keras_private, xla
from keras_adamtype.backend.active import ops, require_training
from keras_adamtype.diagnosis.monitor import ConvergenceMonitor
from keras_adamtype.optimizers import rules
from keras_adamtype.selftest.installation import package_version
from keras_adamtype.selftest.reference import ALL_RULES as RULES
from keras_adamtype.selftest.reference import AutoReference, Reference
from keras_adamtype.selftest.timing import interleave

__all__ = ["RULES", "run"]
_ON_A_CPU = """
This ran on the CPU, so no GPU or TPU was tested. TensorFlow reaches a TPU only under a
strategy: to test one, run this with KERAS_BACKEND=jax."""
Outcome = tuple[bool, str]
Checks = dict[str, Callable[[], Outcome]]
Timings = dict[str, Callable[[], str]]
# One that is cut into blocks, three that are stacked, and a scalar.
_SHAPES = [(xla.BLOCK // 500, 501), (7, 3), (7, 3), (7, 3), ()]
_UPDATES, _AUTO_UPDATES, _FAR = 8, 30, 9
# Of the largest distance moved, and of each term.
_TOLERANCE, _TERM_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-4, 1e-3, 2e-2
# JAX's own tests hold a TPU's exp and pow to about this relative error. Past it, a
# device gets no more allowance.
_LARGEST_FUNCTION_ERROR = 2e-4
# A step compounds several such errors, and the terms subtract nearly equal stepsizes.
_STEP_ALLOWANCE, _TERM_ALLOWANCE = 10, 50
_TIMED = [(1024, 1024)] * 8


def run(rules: list[str], timings: Timings | None = None) -> int:
    """Print the table and return the exit status. `timings` replace the speed row."""
    require_training()
    checks: Checks = {
        rule: functools.partial(rule_against_reference, rule) for rule in rules
    }
    checks |= {
        "the guard": guard_against_reference,
        "bfloat16 state": small_state_against_reference,
        'the rate "auto"': auto_against_reference,
        "monitored fit": monitored_fit,
    }
    timings = timings or {"speed": speed}
    rows = []
    progress = keras.utils.Progbar(len(checks) + len(timings), unit_name="check")
    for name in [*checks, *timings]:
        try:
            if name in checks:
                is_right, detail = checks[name]()
                verdict = "ok" if is_right else "FAILED"
            else:
                # No speed is wrong, so a timing gets no verdict.
                verdict, detail = "", timings[name]()
        except Exception as error:
            verdict = "FAILED"
            detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        rows.append([name, verdict, detail.replace("|", r"\|")])
        progress.add(1)
    result = keras.ops.ones(1) + 1
    print(
        f"\nkeras-adamtype {package_version()}, "
        f"Keras {keras.__version__}, {ops.device_name(result)}, "
        f"Python {platform.python_version()}, {platform.platform(terse=True)}\n"
    )
    print(tabulate(rows, ["Check", "Result", "Measured"], "github"))
    if ops.is_on_cpu(result):
        print(_ON_A_CPU)
    return int(any(verdict == "FAILED" for _, verdict, _ in rows))


def rule_against_reference(rule: str) -> Outcome:
    step, terms = _errors(rule)
    term_tolerance = _TERM_TOLERANCE + _TERM_ALLOWANCE * _function_error()
    is_right = step <= _step_tolerance() and terms <= term_tolerance
    return is_right, f"error of the steps {step:.0e}, of the terms {terms:.0e}"


def guard_against_reference() -> Outcome:
    step, _ = _errors("Adam", guard=True)
    is_right = step <= _step_tolerance()
    return is_right, f"error of the steps {step:.0e}, around a NaN gradient"


def small_state_against_reference() -> Outcome:
    step, _ = _errors("AMSGrad", state_dtype="bfloat16")
    return step <= _BFLOAT16_TOLERANCE, f"error of the steps {step:.0e}"


def auto_against_reference() -> Outcome:
    """On a parabola that is far away, so that the rate has to grow."""
    random = np.random.default_rng(0)
    # The sample is exact where a size divides it, or all coordinates are alike.
    first = [np.full((128, 300), 0.1), random.normal(size=(8, 4)), np.zeros(4)]
    weights = [keras.Variable(x.astype("float32")) for x in first]
    settings = RULES["AMSGrad"]
    optimizer = rules.AMSGrad(
        "auto", total_steps=_AUTO_UPDATES, jit_compile=_jit_compile(), **settings
    )
    rate, origin = AutoReference(first, _AUTO_UPDATES, 1), _flat(weights)
    optimizer.build(weights)
    keras_private.learning_rate_source(optimizer).plan(trust=1)
    reference = Reference("AMSGrad", origin, rate, **settings)
    for _ in range(_AUTO_UPDATES):
        optimizer.apply([x - _FAR for x in weights], weights)
        reference.step(reference.x - _FAR)
    error = np.abs(_flat(weights) - reference.x).max() / _FAR
    grown = max(rate.distances) / rate.start
    is_right = error <= _step_tolerance()
    return is_right, f"error of the steps {error:.0e}, rate × {grown:.0f}"


def _step_tolerance() -> float:
    return _TOLERANCE + _STEP_ALLOWANCE * _function_error()


def _function_error() -> float:
    """Return the relative error of the device's exp, expm1, log and pow, capped."""
    x = np.geomspace(2, 20, 256).astype("float32")
    on_device, exact = keras.ops.convert_to_tensor(x), x.astype("float64")
    pairs = [
        (ops.exp(-on_device), np.exp(-exact)),
        (ops.expm1(-1 / on_device), np.expm1(-1 / exact)),
        (ops.log(on_device), np.log(exact)),
        (on_device**0.4, exact**0.4),
    ]
    error = max(np.abs(ops.to_host(found) / true - 1).max() for found, true in pairs)
    return min(_LARGEST_FUNCTION_ERROR, float(error))


def _jit_compile() -> bool | str:
    """Force XLA on TensorFlow's CPU, where "auto" leaves so small an update alone.

    On another device, "auto" compiles any update if XLA can run there.
    """
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return (is_tensorflow and ops.is_on_cpu(keras.ops.ones(1) + 1)) or "auto"


def _errors(rule: str, **options: Any) -> tuple[float, float]:
    settings = {"learning_rate": 0.05, "sqrt_decay": False, **RULES[rule]}
    options["jit_compile"] = _jit_compile()
    optimizer = getattr(rules, rule)(track_terms=True, **settings, **options)
    weights = [keras.Variable(np.zeros(shape, "float32")) for shape in _SHAPES]
    reference = Reference(rule, _flat(weights), **settings)
    random = np.random.default_rng(0)
    for update in range(_UPDATES):
        # The scale jumps about, so that v both rises and falls.
        scale = 3.0 ** random.uniform(-2, 1)
        if optimizer.guard and update == _UPDATES // 2:
            scale = math.nan
        gradients = [
            np.array(scale * random.normal(size=s), "float32") for s in _SHAPES
        ]
        optimizer.apply([*map(keras.ops.convert_to_tensor, gradients)], weights)
        if math.isfinite(scale):
            reference.step(_flat(gradients))
    step = np.abs(_flat(weights) - reference.x).max() / np.abs(reference.x).max()
    terms = optimizer.terms()
    errors = [abs(terms[k] - x) / (abs(x) + 1e-12) for k, x in reference.terms.items()]
    return float(step), float(np.max(errors))


def _flat(arrays: list[Any]) -> np.ndarray:
    return np.concatenate(
        [np.ravel(ops.to_host(keras.ops.convert_to_tensor(x))) for x in arrays]
    )


def monitored_fit() -> Outcome:
    """Keras' AMSGrad and ours, each watched, must give the same terms."""
    x = np.random.default_rng(0).normal(size=(1600, 8)).astype("float32")
    found = []
    for optimizer in (
        rules.AMSGrad(0.01, beta_2=0.999, epsilon=1e-7),
        keras.optimizers.Adam(0.01, amsgrad=True),
    ):
        seeded = keras.initializers.GlorotUniform
        layers = [
            keras.layers.Dense(16, "tanh", kernel_initializer=seeded(0)),
            keras.layers.Dense(1, kernel_initializer=seeded(1)),
        ]
        model = keras.Sequential([keras.Input((8,)), *layers])
        model.compile(optimizer, "mse")
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            monitor = ConvergenceMonitor(folder, 10, verbose=False)
            model.fit(
                x, np.sin(x[:, :1]), verbose=0, shuffle=False, callbacks=[monitor]
            )
        if faults := [w for w in caught if "ConvergenceMonitor" in str(w.message)]:
            raise RuntimeError(faults[0].message)
        found.append(monitor.history[-1])
    ours, theirs = found
    error = max(
        abs(ours[k] / theirs[k] - 1) for k in ("steps", "step_energy", "grad_norm_sq")
    )
    # An accelerator multiplies matrices with fewer digits.
    return (
        error < 1e-2,
        f"{ours['steps']} updates, terms within {error:.0e} of Keras' run",
    )


def speed() -> str:
    latest: list[Any] = [None]

    def step_of(optimizer: Any) -> Any:
        weights = [keras.Variable(np.zeros(shape, "float32")) for shape in _TIMED]
        update = ops.updater(optimizer, weights, [keras.ops.ones(s) for s in _TIMED])
        return lambda: latest.__setitem__(0, update())

    optimizers = {
        "Keras": keras.optimizers.Adam(amsgrad=True),
        "ours": rules.AMSGrad(),
        "tracked": rules.AMSGrad(track_terms=True),
    }
    steps = {name: step_of(each) for name, each in optimizers.items()}
    theirs, ours, tracked = interleave(
        steps, 1, lambda: ops.to_host(latest[0])
    ).values()
    return (
        f"AMSGrad at 8M parameters over Keras' {theirs.median * 1e3:.3g} ms: "
        f"{ours.over(theirs)}, tracked {tracked.over(theirs)}"
    )
