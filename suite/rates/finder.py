"""Print the held-out loss at each method's rate, over that of the grid's best rate."""

import jax
import numpy as np
from tabulate import tabulate

from keras_adamtype import find_learning_rate
from suite.rates import problems
from suite.rates.training import Runs
from suite.training import BATCH

SEEDS, CLOSE = 2, 1.25
METHODS = ("finder", "steepest", "lowest / 10", "default")


def range_test(runs, optimizer):
    """Return the learning rates that a range test picks: steepest, and lowest / 10.

    The test is one sweep of 100 updates, smoothed and cut off as fastai does it.
    """
    rates = np.geomspace(1e-7, 10, 100)
    losses = runs.run(optimizer, rates, runs.shuffled(100, 0))[0].astype("float64")
    weights = 0.98 ** np.arange(100)
    with np.errstate(all="ignore"):
        smooth = np.convolve(losses, weights)[:100] / np.cumsum(weights)
        lowest = np.fmin.accumulate(smooth)
        end = np.argmax([*~(smooth < lowest + 3 * np.abs(lowest)), True])
    rates, smooth = (a[10 : max(end - 5, 12)] for a in (rates, smooth))
    return rates[np.diff(smooth).argmin()], rates[smooth.argmin()] / 10


def judge(name, runs, optimizer):
    """Return each method's loss over the best, and if it is worse than untrained."""
    make, default = problems.OPTIMIZERS[optimizer]
    family, model = problems.KNOWN[name], runs.model
    model.compile(
        make(problems.rate_of(optimizer, default, runs.updates)), family.loss()
    )
    found = find_learning_rate(
        model,
        *runs.rows,
        batch_size=BATCH,
        epochs=1,
        steps_per_epoch=runs.updates,
        verbose=0,
    )

    def loss_at(rate):
        return problems.excess(
            name, runs.held_out_losses(optimizer, rate, SEEDS).mean()
        )

    near = family.sgd_rate if optimizer == "SGD" else 3e-3
    best = loss_at(problems.best_of_grid(loss_at, near))
    # Without an answer, a user keeps the default.
    rates = found.learning_rate or default, *range_test(runs, optimizer), default
    ratios = [loss_at(rate) / best for rate in rates]
    print(
        name,
        optimizer,
        found.learning_rate,
        found.updates,
        *(f"{x:.2f}" for x in ratios),
        flush=True,
    )
    return ratios, np.array(ratios) * best > problems.excess(
        name, runs.loss_of(runs.start)
    )


def main(args):
    names, is_tuning = args.only, args.tuning
    print("problem, optimizer, rate found, updates spent,", ", ".join(METHODS))
    cases = []
    for name in names or (problems.TUNING if is_tuning else problems.HELD_OUT):
        runs = Runs(name)
        cases += [judge(name, runs, optimizer) for optimizer in problems.OPTIMIZERS]
        jax.clear_caches()
    ratios, is_worse = np.array(cases).transpose(1, 2, 0)
    rows = [
        [
            method,
            f"{(x <= CLOSE).sum()} of {len(x)}",
            np.median(x),
            x.max(),
            worse.sum(),
        ]
        for method, x, worse in zip(METHODS, ratios, is_worse, strict=True)
    ]
    header = ["", f"Within {CLOSE}", "Median", "Worst", "Worse than untrained"]
    print(tabulate(rows, header, "github", floatfmt=".3g"))
