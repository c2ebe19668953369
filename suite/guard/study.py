"""Print how the guard and its rivals do, on problems new to their constants."""

import math

import numpy as np
from tabulate import tabulate

from suite.families import FAMILIES
from suite.guard.training import CONTENDERS, Case, train

# By study: the problems that the constants were chosen on, then the others.
PROBLEMS = {
    "memorizing": (
        "mlp deep_and_narrow",
        "fine_tuning long_run bag_of_words frozen_body row_attention margin two_towers",
    ),
    "rates": ("gru", "transformer"),
    "bad_batches": ("mlp large_targets", "residual fine_tuning"),
    "rare_rows": (
        "rare_class rare_thousands",
        "very_rare_class rare_digit lognormal pareto claims",
    ),
    "changes_of_scale": ("mlp likelihood", "residual two_towers denoiser"),
    "healthy": (
        "mlp large_targets cnn deep_and_narrow recommender likelihood",
        "transformer autoencoder batch_norm fine_tuning lstm bag_of_words residual "
        "cosine long_run convolution_1d simple_rnn row_attention denoiser two_towers "
        "deep_selu counts margin frozen_body",
    ),
}
FAULTS = {
    "NaN input": {"bad_input": math.nan},
    "infinite input": {"bad_input": math.inf},
    "input of 1e30": {"bad_input": 1e30},
    "target of 1e9": {"bad_target": 1e9},
    "target of −9999": {"bad_target": -9999.0},
}
# The weight of the loss, by update.
SCALES = {
    "1e5 for 100 updates, then 1": lambda t: np.where(t <= 100, 1e5, 1.0),
    "1e4 for 1,000, then 1": lambda t: np.where(t <= 1000, 1e4, 1.0),
    "1, then 1e6 from 500": lambda t: np.where(t <= 500, 1.0, 1e6),
    "1e5 falling to 1 over 200": lambda t: 1e5 ** np.maximum(1 - t / 200, 0),
    "1e5 falling to 1 over 2,000": lambda t: 1e5 ** np.maximum(1 - t / 2000, 0),
}


def has_spiked(loss: np.ndarray) -> bool:
    """Whether the loss came back up, a hundredfold and to 1% of where it began."""
    means = loss[: len(loss) // 10 * 10].reshape(-1, 10).mean(1)
    lowest = np.minimum.accumulate(means)
    return bool(
        np.any((lowest > 0) & (means > 100 * lowest) & (means > 0.01 * means[0]))
    )


def memorizing(name, contenders):
    """Return a row with each contender's runs that spiked, and its median loss."""
    cells = []
    for contender in contenders:
        results = train(name, contender, [Case()], 8000, rows=128)
        spikes = sum(map(has_spiked, results.losses[0]))
        cells.append(f"{spikes}; {np.median(results.final):.0e}")
    return [[name, *cells]]


def rates(name, contenders):
    """Return a row of final losses for each learning rate."""
    cases = [Case(rate) for rate in (3e-3, 1e-2, 3e-2, 0.1)]
    finals = [train(name, c, cases, 400).final.mean(1) for c in contenders]
    return [
        [f"{name} at {case.rate:g}", *(f"{x[i]:.3f}" for x in finals)]
        for i, case in enumerate(cases)
    ]


def bad_batches(name, contenders):
    """Return a row for each fault: the worst final loss over a clean run's."""
    n = FAMILIES[name].updates
    timings = {
        "early": (3, 6, 10, 15, 20),
        "late": tuple(n * k // 10 for k in range(5, 10)),
        "in a row": tuple(range(n // 2, n // 2 + 5)),
        "the first five": (1, 2, 3, 4, 5),
    }
    cases = [Case()] + [
        Case(bad_updates=when, **fault)
        for fault in FAULTS.values()
        for when in timings.values()
    ]
    columns = []
    for contender in contenders:
        final = train(name, contender, cases, n).final.mean(1)
        ratios = np.nan_to_num(final[1:] / final[0], nan=np.inf).reshape(
            len(FAULTS), -1
        )
        columns.append([*ratios[:, :-1].max(1), ratios[:, -1].max()])
    return [
        [f"{name}: {title}", *(f"{x[i]:.2f}" if x[i] < 1e9 else "NaN" for x in columns)]
        for i, title in enumerate([*FAULTS, "any, from update 1"])
    ]


def rare_rows(name, contenders):
    """Return a row of final losses over the first contender's."""
    finals = [train(name, c, [Case()], 6000).final.mean() for c in contenders]
    return [[name, *(f"{x / finals[0]:.2f}" for x in finals)]]


def changes_of_scale(name, contenders):
    """Return a row of final losses for each of `SCALES`."""
    cases = [Case(loss_weight=weight) for weight in SCALES.values()]
    finals = [train(name, c, cases, 6000).final.mean(1) for c in contenders]
    return [
        [f"{name}: {title}", *(f"{x[i]:.3g}" for x in finals)]
        for i, title in enumerate(SCALES)
    ]


def healthy(name, contenders):
    """Return a row on how the guard changes a run of Adam that has no fault."""
    updates = min(FAMILIES[name].updates, 5000)
    plain, guarded = (train(name, c, [Case()], updates) for c in ("Adam", "guard"))
    change = (guarded.final - plain.final)[0] / np.abs(plain.final[0])
    is_left_alone = guarded.stepped_in[0] == 0
    apart = np.abs(guarded.weights - plain.weights)[0, is_left_alone].max(initial=0)
    return [[name, guarded.stepped_in[0], " ".join(f"{x:+.1%}" for x in change), apart]]


def main(args):
    contenders = args.optimizers or CONTENDERS
    for study in args.only or PROBLEMS:
        names = PROBLEMS[study][not args.tuning].split()
        rows = [r for name in names for r in globals()[study](name, contenders)]
        own = ["Stepped in", "Change in loss", "Weights apart where it did not"]
        header = [study, *(own if study == "healthy" else contenders)]
        print(
            tabulate(rows, header, "github", disable_numparse=True),
            end="\n\n",
            flush=True,
        )
