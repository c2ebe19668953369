import math

import keras
import numpy as np
import pytest

from keras_adamtype import SGD, Adam, AMSGrad, ConvergenceMonitor, diagnose
from keras_adamtype.terms.history import History
from tests import helpers as h
from tests.logs import Logs


@h.only_on("jax")
def test_runs_known_from_theory():
    from tests.terms.known_runs import known_runs

    verdicts = [
        (name, right, diagnose(run).status) for right, name, run in known_runs()
    ]
    wrong = [verdict for verdict in verdicts if verdict[1] != verdict[2]]
    assert len(verdicts) >= 250
    assert not wrong


@pytest.mark.parametrize("run", [[], h.sgd_history(lambda t: 0.1, 40, 1)])
def test_too_early(run):
    assert diagnose(run).status == "too_early"


def test_a_broken_sum_outranks_a_short_run():
    (point,) = h.sgd_history(lambda t: 0.1, 1, 1)
    assert diagnose([{**point, "step_energy": math.nan}]).status == "diverged"
    assert diagnose([{**point, "oscillation_sq": math.inf}]).status == "too_early"


@pytest.mark.parametrize(
    ("rate", "status", "energy_trend"),
    [
        (lambda t: 0.1, "needs_decay", 1),
        (lambda t: t**-0.5, "converging", 2**-0.5),
        (lambda t: 1 / t, "converging", 0.5),
        (lambda t: t**-2, "stalled", 0.25),
    ],
)
def test_trend_is_per_doubling_however_points_are_spaced(rate, status, energy_trend):
    run = h.sgd_history(rate, 1000, 10)
    for points in (run, [run[k] for k in (9, 28, 52, 80, 99, 99)]):
        diagnosis = diagnose(points)
        assert diagnosis.status == status
        assert diagnosis.figures["energy_trend"] == pytest.approx(
            energy_trend, rel=0.08
        )


def test_one_drop_of_the_rate_is_no_oscillation():
    run = h.sgd_history(lambda t: 0.1 if t < 700 else 0.01, 1000, 10)
    assert diagnose(run).status in ("converging", "needs_decay")


def test_bad_history_is_refused():
    run = h.sgd_history(lambda t: 0.1, 100, 10)
    for bad, cause in [(run[::-1], "in order"), (run[0], "list of"), ([{}], "keys")]:
        with pytest.raises(ValueError, match=cause):
            diagnose(bad)


def test_history_stays_small_and_keeps_the_verdict():
    history, run = History(), h.sgd_history(lambda t: t**-0.5, 20_000, 2)
    for terms in run:
        history.add(terms)
    assert len(history.points) < 350
    assert history.points[-1] == run[-1]
    assert diagnose(history.points).figures == pytest.approx(
        diagnose(run).figures, rel=0.03
    )


def test_monitor_names_the_oscillating_layer(tmp_path, capsys):
    weights = [keras.Variable([1.0], name=name) for name in ("calm", "<b>wild|")]
    optimizer = Adam(0.1, beta_1=0, beta_2=0.1, bias_correction=False)
    with ConvergenceMonitor(tmp_path, 11, optimizer=optimizer) as monitor:
        for t in range(220):
            h.train(optimizer, weights, [[[1.0], [-1.0 if t % 11 else 11.0]]])
            monitor.step()
    assert monitor.diagnosis.status == "oscillating"
    assert monitor.diagnosis.layers["<b>wild|"] == pytest.approx(1)
    assert str(monitor.diagnosis) in capsys.readouterr().out
    text = Logs(tmp_path).last("diagnosis").decode()
    assert text.startswith("**oscillating**")
    assert "| &#60;b&#62;wild&#124; | 100% |" in " ".join(text.split())


def test_monitor_blames_the_layer_of_the_first_nan(tmp_path):
    weights, steps, optimizer = h.variables(), h.gradients(3), SGD(global_clipnorm=1.0)
    steps[1][1][0] = np.nan
    with (
        pytest.warns(RuntimeWarning),
        ConvergenceMonitor(tmp_path, optimizer=optimizer) as monitor,
    ):
        h.train(optimizer, weights, steps)
    assert monitor.diagnosis.status == "diverged"
    assert monitor.diagnosis.layers == {weights[1].path: 1}


@pytest.mark.slow
def test_resumed_run_is_judged_whole_and_in_silence(tmp_path, capsys):
    def fit(model, folder, epochs):
        monitor = ConvergenceMonitor(tmp_path / folder, 8, verbose=False)
        h.fit(model, monitor, epochs=epochs)
        return monitor.diagnosis

    model = h.small_model(AMSGrad(0.05))
    fit(model, "logs", 7)
    model.save(tmp_path / "m.keras")
    resumed = fit(keras.saving.load_model(tmp_path / "m.keras"), "logs", 1)
    continued = fit(model, "elsewhere", 1)
    unbroken = fit(h.small_model(AMSGrad(0.05)), "unbroken", 8)
    assert "energy_trend" in unbroken.figures
    for diagnosis in (resumed, continued):
        assert diagnosis.figures == pytest.approx(unbroken.figures, rel=1e-3)
    assert capsys.readouterr().out == ""
