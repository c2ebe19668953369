"""Print the held-out loss of `AMSGrad("auto")` and its rivals, over a tuned run's."""

import functools
import warnings

import jax
import numpy as np
from tabulate import tabulate

from suite.guard.others import OTHERS
from suite.rates import demanding, problems
from suite.rates.rivals import Rivals, warmed

CLOSE, WORSE = 1.15, 1.05
TUNING = [*problems.TUNING, *demanding.TUNING]
HELD_OUT = [*problems.HELD_OUT, *OTHERS, *demanding.HELD_OUT]
# These are also run for other lengths than their own.
_SHORT = (
    *("mlp", "cnn", "gru", "transformer", "residual", "autoencoder", "layer_norm"),
    *("wide_regression", "bag_of_words", "convolution_1d", "simple_rnn", "denoiser"),
    *("row_attention", "pooled_cnn", "wide_tanh", "pre_norm_64", "deep_layer_norm"),
)
_LONG = {"tanh_regression": 10_000, "layer_norm": 6000, "cosine": 10_000}
_LONG |= {"gated": 20_000, "wide_and_deep": 20_000, "forecaster": 5000}


def lengths_of(name):
    own = problems.KNOWN[name].updates
    return [own, *[100] * (name in _SHORT), *filter(None, [_LONG.get(name)])]


def race(rivals, updates):
    """Return each method's curve, and last the yardstick's."""
    train, ones = rivals.train, np.ones(updates)
    tuned = functools.cache(lambda rate: train("Adam", warmed(rate, updates)))
    best = problems.best_of_grid(lambda rate: tuned(rate).losses[-1], 0.01)
    return {
        '`AMSGrad("auto")`': train("auto", ones),
        "Keras' Adam, at its default": train("Adam", 1e-3 * ones),
        "Adam at 0.01, with warm-up and decay": tuned(0.01),
        "Adam at the finder's rate": rivals.with_the_finder(updates),
        "Optax's Prodigy, with decay": train("Prodigy", np.linspace(1, 0, updates)),
        "Keras' `ScheduleFreeAdamW`": train("ScheduleFreeAdamW", ones),
        "Keras' `Muon`": train("Muon", ones),
        "The yardstick": tuned(best),
    }


def judge(name):
    """Return, for each length, each method's row of figures."""
    rivals, cases = Rivals(name), []
    for updates in lengths_of(name):
        with warnings.catch_warnings(action="ignore"):
            curves = race(rivals, updates)
        _, default, *_, best = curves.values()
        cases.append(
            {
                method: (
                    curve.losses[-1] / best.losses[-1],
                    curve.losses[-1] / default.losses[-1],
                    curve.losses[-1] > rivals.first_loss,
                    _time_to(default.losses[-1], curve) / default.seconds[-1],
                )
                for method, curve in curves.items()
            }
        )
        ratios = (f"{row[0]:.2f}" for row in cases[-1].values())
        print(name, updates, *ratios, flush=True)
    jax.clear_caches()
    return cases


def _time_to(target, curve):
    return curve.seconds[curve.losses <= target].min(initial=np.inf)


def summary(cases):
    rows = []
    for method in cases[0]:
        ratio, over_default, diverged, time = np.array([x[method] for x in cases]).T
        counts = (ratio <= CLOSE).sum(), (over_default > WORSE).sum(), diverged.sum()
        rows.append(
            [method, np.median(ratio), ratio.max(), *counts, np.median(time)],
        )
    header = [f"{len(cases)} cases", "Median", "Worst", f"Within {CLOSE}"]
    header += ["5% behind the default", "Worse than at first", "Time"]
    return tabulate(rows, header, "github", floatfmt=".3g")


def main(args):
    names, is_tuning = args.only, args.tuning
    names = names or (TUNING if is_tuning else HELD_OUT)
    print(summary([case for name in names for case in judge(name)]))
