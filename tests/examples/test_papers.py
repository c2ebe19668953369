"""Each claim of the papers' small experiments, on the examples' own code."""

import numpy as np
import pytest

from keras_adamtype import diagnose
from tests import helpers as h

if h.BACKEND != "jax":
    pytest.skip("for jax only", allow_module_level=True)

import chen_oscillation
import chen_quadratic
import chen_rates
import faw_failure
import faw_rate
import faw_smoothness
import toy


def quadratic(stepsize):
    runs = chen_quadratic.compare(stepsize)
    return {name: run.x[0, :, 0] for name, run in runs.items()}, runs


def assert_cycles(x, size):
    assert np.abs(x[-100:]) == pytest.approx(size, rel=1e-4)
    assert x[-1] == pytest.approx(-x[-2], rel=1e-4)


def late_share(run, key):
    sums = run.term(key)
    return 1 - sums[len(sums) // 2 - 1] / sums[-1]


def test_figure_2():
    x, runs = quadratic("0.1")
    assert not np.isfinite(x["SGD"][-1])
    assert_cycles(x["Adam"], 0.05)
    assert abs(x["AMSGrad"][-1]) < 1e-30
    # The step energy tells them apart: it grows linearly, or not at all.
    assert late_share(runs["Adam"], "step_energy") == pytest.approx(0.5, abs=0.01)
    assert late_share(runs["AMSGrad"], "step_energy") == 0


def test_figure_3():
    x, runs = quadratic("0.01")
    assert_cycles(x["SGD"], abs(x["SGD"][-1]))
    assert abs(x["SGD"][-1]) == pytest.approx(1, rel=1e-3)
    assert_cycles(x["Adam"], 0.005)
    assert abs(x["AMSGrad"][-1]) < 1e-30
    energy = {name: run.term("step_energy")[-1] for name, run in runs.items()}
    assert energy["SGD"] > energy["Adam"] > energy["AMSGrad"]
    statuses = [diagnose(run.histories[0]).status for run in runs.values()]
    assert statuses == ["needs_decay", "needs_decay", "converging"]


def test_figure_4():
    x, runs = quadratic("0.001")
    assert abs(x["SGD"][-1]) < 1e-30 < abs(x["AMSGrad"][-1]) < 1e-3
    stepsize = {name: run.term("stepsize_min")[-1] for name, run in runs.items()}
    assert stepsize["AMSGrad"] < stepsize["SGD"] / 100
    assert_cycles(x["Adam"], 0.0005)


def test_figure_5():
    x, _ = quadratic("0.1/√t")
    # SGD's factor |1 − 20/√t| falls under 1 after t = 100.
    assert np.abs(x["SGD"]).argmax() + 1 in (99, 100)
    assert abs(x["SGD"][-1]) < 1e-30
    assert (np.diff(np.abs(x["AMSGrad"])) < 0).all()
    assert abs(x["AMSGrad"][-1]) < 1e-6
    # Adam cycles at α_t/2, which shrinks only as 1/√t.
    assert np.abs(x["Adam"][[2499, 9999]]) == pytest.approx([1e-3, 5e-4], rel=0.01)


@pytest.mark.each_backend
def test_figure_6():
    runs = chen_oscillation.compare()
    assert runs["Adam"].x[0, -1, 0] == pytest.approx(788.5, abs=0.05)
    assert chen_oscillation.late_ratio(runs["Adam"]) == pytest.approx(0.2004, abs=5e-5)
    assert abs(runs["AMSGrad"].x[0, -1, 0]) < 1e-6
    assert chen_oscillation.late_ratio(runs["AMSGrad"]) == 0
    # It drifts as Adam does until its clipping lets the rare large gradient through.
    assert runs["ADOPT"].x.max() == pytest.approx(62, abs=1)
    assert np.abs(runs["ADOPT"].x[0, -100:]).max() < 3


@pytest.mark.parametrize("corollary", chen_rates.COROLLARIES)
def test_rates_are_at_least_those_of_the_corollaries(corollary):
    best = chen_rates.best_gradient(*chen_rates.COROLLARIES[corollary], 30_000)
    # log T/√T has this power over the same range.
    assert toy.fitted_power(best, 1000) < -0.38


@pytest.mark.each_backend
def test_normalized_and_clipped_sgd_walk_away_where_adagrad_norm_converges():
    final = {k: np.median(x[:, -1]) for k, x in faw_failure.compare(runs=21).items()}
    assert final["AdaGradNorm"] < 1e-3
    assert [final["NormalizedSGD"], final["ClippedSGD"]] == pytest.approx(
        [280, 280], 0.03
    )


@pytest.mark.parametrize("function", faw_smoothness.GRADIENTS)
def test_only_sgd_blows_up_from_a_steep_start(function):
    for method in faw_smoothness.METHODS:
        outcomes = faw_smoothness.outcomes(function, method, 0.1)
        assert outcomes[0] == "converged"
        assert ("blew up" in outcomes) == (method == "SGD")


def test_adagrad_norm_rate_under_affine_variance():
    best = faw_rate.best_gradient(0.5, 30_000)
    assert toy.fitted_power(best, 1000) == pytest.approx(-0.5, abs=0.1)
