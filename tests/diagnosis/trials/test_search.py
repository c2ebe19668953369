"""The search alone, on made-up losses."""

import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from keras_adamtype.diagnosis.trials import search
from keras_adamtype.diagnosis.trials.runner import batch_order
from keras_adamtype.optimizers.schedules import Shape
from tests import helpers as h

pytestmark = h.once


class Valley:
    """A stand-in for `Trials`, with one best rate. Five times that rate blows up."""

    distinct_updates, is_adaptive, spent = 200, True, 0

    def __init__(self, best, guess):
        self.best, self.guess = best, guess

    def step_per_rate(self):
        return 0.1 / self.guess

    def untrained_losses(self, updates):
        yield 30.0

    def losses(self, rate, updates):
        for t in range(updates):
            self.spent += 1
            loss = (1 + math.log10(rate / self.best) ** 2) / (1 + t / 10)
            yield loss if rate < 5 * self.best else math.inf


@hypothesis.given(st.floats(-7, 0), st.floats(-2, 3), st.integers(60, 2000))
def test_the_search_keeps_to_its_budget_and_finds_the_best_rate(best, off, budget):
    runner = Valley(10**best, 10 ** (best + off))
    outcome = search.search(runner, search.Plan(budget, 1000), 0)
    assert runner.spent <= budget
    assert outcome.rate < 2 * runner.best
    assert budget < 600 or outcome.rate > runner.best / 10


def test_a_longer_run_gets_a_lower_rate_unless_it_decays():
    short, long, decayed = (
        search.search(Valley(0.01, 0.01), search.Plan(600, length), decay).rate
        for length, decay in [(200, 0), (20_000, 0), (20_000, 1)]
    )
    assert long < decayed < short


@hypothesis.given(st.integers(2, 300), st.integers(2, 300))
def test_a_trial_is_scored_on_batches_that_it_has_not_seen(updates, batches):
    order, scored = batch_order(updates, batches)
    assert len(order) == updates
    assert order.max() < batches
    assert len(set(order[-scored:]) - set(order[:-scored])) == scored


def test_a_short_warm_up_survives_compression_to_a_trial():
    shape = Shape.of(lambda t: 2 * min(t / 100, 1 - (t - 100) / 1e5), 100_000)
    shares = shape.squeezed(30)
    assert (shape.peak, shape.decay) == pytest.approx((2, 1), rel=0.01)
    assert shares.argmax() in (9, 10)
    assert (np.diff(shares[:10]) > 0).all()
    assert shares[-1] < 0.05


class PartTrained(Valley):
    """A high rate adds noise at once, and pays only later."""

    def untrained_losses(self, updates):
        yield 1.0

    def losses(self, rate, updates):
        share = rate / self.best
        for t in range(updates):
            self.spent += 1
            yield 1 + 0.1 * share**2 - 0.002 * max(t - 20, 0) * share


@pytest.mark.parametrize("best", [1e-3, 1e-2, 3e-2])
def test_noise_in_the_short_trials_does_not_hide_a_rate_that_learns(best):
    outcome = search.search(PartTrained(best, 0.01), search.Plan(600, 600), 0)
    assert best / 3 < outcome.rate < 1.5 * best


class Plateau(Valley):
    """The loss drops to a plateau, and leaves it once the rates add up to 2."""

    def untrained_losses(self, updates):
        yield 1.0

    def losses(self, rate, updates):
        for t in range(updates):
            self.spent += 1
            level = 0.5 + 0.5 * math.exp(-500 * rate * t) + 500 * rate * 0.8**t
            yield level * math.exp(-max(rate * t - 2, 0)) if rate < 0.08 else math.inf


class NoisyPlateau(Valley):
    """A rate adds noise to a plateau, and leaves it once the rates add up to 0.3."""

    def untrained_losses(self, updates):
        yield 1.3

    def losses(self, rate, updates):
        for t in range(updates):
            self.spent += 1
            level = 0.75 + 0.55 * math.exp(-300 * rate * t) + 3 * math.sqrt(rate)
            yield (
                level * math.exp(-max(rate * t - 0.3, 0) / 2)
                if rate < 0.08
                else math.inf
            )


def test_long_trials_climb_from_a_rate_that_won_the_short_ones_by_noise():
    outcome = search.search(NoisyPlateau(None, 0.01), search.Plan(600, 1000), 0)
    assert 0.008 < outcome.rate < 0.04


def test_trials_that_end_on_a_plateau_do_not_pull_the_rate_down():
    outcome = search.search(Plateau(None, 0.003), search.Plan(600, 1500), 0)
    assert 0.005 < outcome.rate < 0.04
