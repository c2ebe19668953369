"""The outlook, held to the exact price of noise on a quadratic.

With x ← x − α·g and g = λ·x + noise of variance σ², each coordinate settles at a mean
loss of α·σ²/(2·(2 − α·λ)). Momentum changes that only through the small term α·λ.
"""

import functools

import keras
import numpy as np
import pytest

import keras_adamtype as ours
from keras_adamtype import ConvergenceMonitor, Outlook, TermsLogger
from keras_adamtype.cli import main
from keras_adamtype.report.runs import find_runs
from keras_adamtype.terms.forecast import GAIN_PER_NOISE
from tests import helpers as h
from tests.logs import Logs

RATE, UPDATES = 0.02, 400
SIZES, SIGMAS = (600, 200), (1.0, 3.0)
# A loss with this floor is never near its cap on the noise.
FLOOR = 1000.0
schedules = keras.optimizers.schedules


class Quadratic(keras.Model):
    """Its loss is ½·‖x‖², plus a term whose value is 0 and whose gradient is noise."""

    def __init__(self):
        super().__init__(name="net")
        self.parts = [
            self.add_weight((size,), "zeros", name=name)
            for size, name in zip(SIZES, ("quiet", "noisy"), strict=True)
        ]
        self.built = True

    def call(self, noise):
        x = keras.ops.concatenate([part * 1 for part in self.parts])
        moved = x - keras.ops.stop_gradient(x)
        loss = keras.ops.sum(x * x / 2 + noise * moved, -1, keepdims=True)
        return FLOOR + loss


def noise_samples(count):
    sigmas = np.repeat(SIGMAS, SIZES)
    return (sigmas * np.random.default_rng(0).normal(size=(count, sum(SIZES)))).astype(
        "f"
    )


def trained(
    optimizer, folder, batch_size=1, kind=TermsLogger, updates=UPDATES, **options
):
    """Train the quadratic in `fit`, and return the callback."""
    model, logger = Quadratic(), kind(folder, 50, verbose=False)
    model.compile(optimizer, lambda y, loss: loss, **options)
    period = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    noise = noise_samples(updates * batch_size * period)
    fit = {"shuffle": False, "verbose": 0, "callbacks": [logger]}
    model.fit(noise, np.zeros((len(noise), 1)), batch_size, **fit)
    return logger


def exact_noise(rate=RATE):
    return sum(
        n * rate * s**2 / (2 * (2 - rate)) for n, s in zip(SIZES, SIGMAS, strict=True)
    )


def measured_noise(logger):
    return logger.outlook.noise / GAIN_PER_NOISE


SGD_LIKE = {
    "SGD": lambda **k: ours.SGD(RATE, **k),
    "HeavyBall": lambda **k: ours.HeavyBall(RATE, 0.8, **k),
    "HeavyBall on sums": lambda **k: ours.HeavyBall(RATE / 5, 0.8, sum_gradients=True),
    "Nesterov": lambda **k: ours.HeavyBall(RATE, 0.8, nesterov=True),
    "Keras' SGD": lambda **k: keras.optimizers.SGD(RATE, **k),
    "Keras' momentum": lambda **k: keras.optimizers.SGD(RATE / 5, 0.8, **k),
}


@pytest.mark.each_backend
@pytest.mark.parametrize("name", SGD_LIKE)
def test_the_noise_is_the_exact_excess_loss_of_a_quadratic(name, tmp_path):
    logger = trained(SGD_LIKE[name](), tmp_path)
    # Nesterov's look-ahead damps the jitter by a further share of about 4·α·λ.
    tolerance = 0.12 if name == "Nesterov" else 0.05
    assert measured_noise(logger) == pytest.approx(exact_noise(), tolerance)
    assert logger.outlook.layers == pytest.approx(
        {"net/noisy": 0.75, "net/quiet": 0.25}, abs=0.03
    )


ADAPTIVE = {
    "AMSGrad": functools.partial(ours.AMSGrad, 0.05),
    "Keras' Adam": functools.partial(keras.optimizers.Adam, 0.05),
    "Keras' RMSprop": functools.partial(keras.optimizers.RMSprop, 0.05),
    "Keras' RMSprop with momentum": lambda: keras.optimizers.RMSprop(0.01, 0.99, 0.8),
    "RMSprop with momentum": lambda: ours.RMSprop(0.01, 0.99, 0.8),
    "Keras' Nadam": functools.partial(keras.optimizers.Nadam, 0.03, 0.8),
    "Keras' Adamax": functools.partial(keras.optimizers.Adamax, 0.2),
    "Keras' Adagrad": functools.partial(keras.optimizers.Adagrad, 1.0),
    "ADOPT": functools.partial(ours.ADOPT, 0.05, beta_2=0.99),
    "AdaGradNorm": functools.partial(ours.AdaGradNorm, 30.0),
    "16-bit state": functools.partial(ours.Adam, 0.05, state_dtype="bfloat16"),
    "scheduled beta_1": lambda: ours.Adam(
        0.05, schedules.PolynomialDecay(0.9, 50, 0.7)
    ),
    "auto": lambda: ours.AMSGrad("auto", total_steps=4000, rate_scale=10),
    "global clip": lambda: ours.HeavyBall(0.2, 0.8, global_clipnorm=10.0),
    "clip by variable": lambda: ours.SGD(0.2, clipnorm=8.0),
    "Keras' global clip": lambda: keras.optimizers.SGD(0.04, 0.8, global_clipnorm=10.0),
    "Keras' clip by variable": lambda: keras.optimizers.SGD(0.2, clipnorm=8.0),
    "accumulation": lambda: ours.Adam(0.05, gradient_accumulation_steps=2),
    "Keras' accumulation": lambda: keras.optimizers.Adam(
        0.05, gradient_accumulation_steps=2, global_clipnorm=10.0
    ),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(ours.Adam(0.05)),
    "fixed loss scale": lambda: keras.optimizers.SGD(0.02, loss_scale_factor=64.0),
}
IN_CI = "AMSGrad", "Keras' RMSprop", "Keras' global clip", "accumulation"


@pytest.mark.each_backend
@pytest.mark.parametrize("name", [h.case(x, is_slow=x not in IN_CI) for x in ADAPTIVE])
def test_the_noise_is_the_loss_above_the_minimum(name, tmp_path):
    outlook = trained(ADAPTIVE[name](), tmp_path).outlook
    assert outlook.noise / GAIN_PER_NOISE == pytest.approx(outlook.loss - FLOOR, 0.15)


@pytest.mark.each_backend
def test_under_a_schedule_the_noise_is_that_of_the_last_rate(tmp_path):
    schedule = schedules.PolynomialDecay(5 * RATE, UPDATES, RATE)
    logger = trained(ours.HeavyBall(schedule, 0.8), tmp_path)
    assert measured_noise(logger) == pytest.approx(exact_noise(), 0.08)
    assert logger.outlook.rate_has_fallen


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="old Keras")
@pytest.mark.each_backend
def test_the_noise_of_several_optimizers_adds_up(tmp_path):
    inner = {"quiet": ours.SGD(RATE), "noisy": keras.optimizers.SGD(RATE / 5, 0.8)}
    logger = trained(keras.optimizers.MultiOptimizer(lambda v: inner[v.name]), tmp_path)
    assert measured_noise(logger) == pytest.approx(exact_noise(), 0.05)
    assert logger.outlook.layers["net/noisy"] == pytest.approx(0.75, abs=0.03)


@h.only_on("tensorflow")
@pytest.mark.parametrize("name", ["HeavyBall", h.case("Keras' SGD", is_slow=True)])
def test_two_replicas_measure_the_noise_of_the_whole_batch(name, tmp_path):
    with h.two_replicas().scope():
        logger = trained(SGD_LIKE[name](), tmp_path, batch_size=2)
    assert measured_noise(logger) == pytest.approx(exact_noise() / 2, 0.05)


@pytest.mark.each_backend
@pytest.mark.parametrize("has_loss", [True, h.case(False, is_slow=True)])
def test_a_custom_loop_has_an_outlook_if_it_passes_its_loss(has_loss, tmp_path):
    x, optimizer = keras.Variable(np.zeros(sum(SIZES), "f")), SGD_LIKE["HeavyBall"]()
    with TermsLogger(tmp_path, optimizer=optimizer, verbose=False) as logger:
        for noise in noise_samples(300):
            values = h.numpy(x)
            h.train(optimizer, [x], [[values + noise]])
            logger.step(loss=FLOOR + values @ values / 2 if has_loss else None)
    if has_loss:
        assert measured_noise(logger) == pytest.approx(exact_noise(), 0.06)
    else:
        assert logger.outlook is None


UNKNOWN = {
    "a short run": (SGD_LIKE["HeavyBall"], 200),
    "a warm-up": (
        lambda: ours.Adam(schedules.PolynomialDecay(0.0, 1000, 0.1)),
        UPDATES,
    ),
    "an unknown stepsize": (keras.optimizers.Lion, UPDATES),
    "clipping by value": (lambda: ours.SGD(RATE, clipvalue=0.3), UPDATES),
    "a NaN": (lambda: ours.SGD(1e3), UPDATES),
}


@h.only_on("torch")
@pytest.mark.parametrize("case", UNKNOWN)
def test_there_is_no_outlook_where_the_formula_does_not_hold(case, tmp_path):
    make, updates = UNKNOWN[case]
    assert trained(make(), tmp_path, updates=updates).outlook is None
    assert "noise/total" not in {
        tag for _, tag in find_runs(tmp_path, print)[0].scalars()
    }


@h.only_on("torch")
@pytest.mark.filterwarnings("ignore::keras_adamtype.TrainingWarning")
def test_the_monitor_the_report_and_the_charts_give_the_same_shares(tmp_path, capsys):
    monitor = trained(ours.Adam(0.05), tmp_path / "full", kind=ConvergenceMonitor)
    assert monitor.outlook == trained(ours.Adam(0.05), tmp_path / "plain").outlook
    assert str(monitor.outlook) in str(monitor.diagnosis)
    logs, noise = Logs(tmp_path / "full"), monitor.outlook.noise
    assert logs.last("noise/total") == pytest.approx(noise)
    share = logs.last("0 Overview/1 noise share of loss")
    assert share == pytest.approx(noise / monitor.outlook.loss)

    assert monitor.diagnosis.status == "oscillating"
    assert main(["report", str(tmp_path / "full"), "--layers"]) == 0
    _, header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert main(["report", str(tmp_path / "full"), "--csv"]) == 0
    csv = [line.split(",") for line in capsys.readouterr().out.splitlines()]
    latest = {(variable, name): value for _, _, variable, name, value in csv}
    for name, size in zip(("net/quiet", "net/noisy"), SIZES, strict=True):
        shares = {
            "noise": monitor.outlook.layers,
            "oscillation": monitor.diagnosis.layers,
        }
        for column, share in shares.items():
            assert table[name][column] == f"{share[name]:.1%}"
            charted = float(latest[name, f"layer_share_of_{column}"])
            assert charted == pytest.approx(share[name])
        assert table[name]["size"] == str(size)
        assert float(latest[name, "layer_noise"]) == pytest.approx(
            noise * shares["noise"][name]
        )
    assert main(["report", str(tmp_path / "full")]) == 0
    assert str(monitor.outlook) in " ".join(capsys.readouterr().out.split())


@h.only_on("torch")
@pytest.mark.parametrize("make", [ours.SGD, keras.optimizers.SGD])
def test_clipping_and_the_loss_scale_are_charted(make, tmp_path):
    # The gradient's norm is about 49, so that limit clips every other update.
    norm = np.linalg.norm(noise_samples(100), axis=1)
    inner = make(1e-6, global_clipnorm=float(np.median(norm[50:])))
    trained(keras.optimizers.LossScaleOptimizer(inner, 512.0), tmp_path, updates=100)
    logs = Logs(tmp_path)
    assert logs.last("clipping/grad_norm") == pytest.approx(norm[50:].mean(), 1e-4)
    assert logs.last("clipping/share") == pytest.approx(0.5, abs=0.041)
    assert logs.last("loss_scale") == 512


@h.only_on("torch")
def test_keras_logs_are_charted_and_a_turned_validation_loss_is_told(tmp_path):
    (x, y), logger = h.regression_data(160), TermsLogger(tmp_path, verbose=False)
    model = h.small_model(ours.Adam(3e-3), metrics=["mae"])
    options = {"validation_data": (x, -y), "verbose": 0, "callbacks": [logger]}
    history = model.fit(x, y, 4, epochs=8, **options).history
    for name, values in history.items():
        assert Logs(tmp_path).values(f"epoch/{name}") == pytest.approx(values)
    assert logger.outlook.best_epoch == np.argmin(history["val_loss"]) + 1
    assert "the validation loss has risen since epoch" in str(logger.outlook)


@h.only_on("torch")
def test_the_gain_of_the_second_half_survives_a_resume(tmp_path):
    def log(updates, optimizer):
        with TermsLogger(tmp_path, 25, optimizer=optimizer, verbose=False) as logger:
            for step in updates:
                h.train(optimizer, [x], [[np.full(2, (-1.0) ** step, "f")]])
                logger.step(loss=10 - step / 100)
        return logger.outlook

    x, first, second = keras.Variable(np.zeros(2, "f")), ours.Adam(), ours.Adam()
    # The tenths around the middle and at the end are 0.45 of the run apart.
    assert log(range(500), first).recent_gain == pytest.approx(0.45 * 5, 1e-3)
    second.build([x])
    second.set_weights([h.numpy(v) for v in first.variables])
    assert log(range(500, 800), second).recent_gain == pytest.approx(0.45 * 8, 0.12)


@pytest.mark.parametrize(
    ("outlook", "advice"),
    [
        (Outlook(0.09, 0.03, 0.01), "gained 0.01, so decay the rate"),
        (Outlook(0.09, 0.03, -0.01), "gained nothing, so decay the rate"),
        (Outlook(0.09, 0.03, 0.2), "gained 0.2, so train on"),
        (Outlook(2.3, 0.003, 0.001), "a decay or more epochs"),
        (Outlook(0.09, 0.03, 0.01, rate_has_fallen=True), "the rate was being lowered"),
    ],
)
def test_the_advice_follows_the_larger_gain(outlook, advice):
    assert advice in str(outlook)


@h.only_on("torch")
@pytest.mark.parametrize(
    ("make", "is_guaranteed"),
    [
        (lambda: ours.AMSGrad(sqrt_decay=True, bias_correction=False), True),
        (ours.AdaFom, True),
        (ours.AMSGrad, False),
        (lambda: ours.Adam(sqrt_decay=True, bias_correction=False), False),
        (lambda: ours.AdaGrad(global_clipnorm=1.0), False),
        (lambda: keras.optimizers.Adam(amsgrad=True), False),
    ],
)
def test_only_the_corollaries_rules_are_called_guaranteed(
    make, is_guaranteed, tmp_path
):
    monitor = ConvergenceMonitor(tmp_path, 2, verbose=False)
    h.fit(h.small_model(make()), monitor)
    assert ("prove convergence" in monitor.diagnosis.note) == is_guaranteed
    assert find_runs(tmp_path, print)[0].diagnosis.is_guaranteed == is_guaranteed
