"""Facts of runs that never took place. By default, three kernels that learn well."""

import numpy as np

from keras_adamtype.diagnosis.checks.engine import Engine
from keras_adamtype.diagnosis.facts.journal import Journal, Window
from keras_adamtype.diagnosis.facts.probes import LayerScore, ProbeScores, Score
from keras_adamtype.diagnosis.facts.setup import Entry, Inputs, Output, Setup, Targets
from keras_adamtype.diagnosis.facts.training import Optimizer, Training

NAMES = ["first/kernel", "middle/kernel", "last/kernel"]
ONES = np.ones(3)


def training(
    updates=400,
    loss=lambda t: 0.1 + 0.9 * np.exp(-t / 40),
    gradient=lambda t: 1.0,
    step=lambda t: 3e-3,
    rate=lambda t: 1e-3,
    by_kernel=ONES,
    epochs=(),
    setup=None,
    optimizer=None,
    is_over=False,
    **window,
):
    """Return a made-up `Training`.

    Args:
        loss, gradient, step, rate: Functions from the updates' numbers to each series.
            Steps are shares of the weights' size.
        by_kernel: Each kernel's share of the gradient.
        setup, optimizer, **window: Fields of `Setup`, `Optimizer` and `Window` to
            override.
    """
    journal, t = Journal(0), np.arange(1.0, updates + 1)
    loss, gradient, step, rate = (f(t) + 0 * t for f in (loss, gradient, step, rate))
    for start in [*range(0, min(updates, 100), 25), *range(100, updates, 100)]:
        part = slice(start, start + (25 if start < 100 else 100))
        norms, steps = gradient[part], step[part]
        kernel_gradients = np.median(norms) * by_kernel
        values = {
            "has_gradient": ONES > 0,
            "gradient": kernel_gradients,
            "active_gradient": kernel_gradients / 10,
            "first_gradient": norms[0] * by_kernel,
            "peak_gradient": norms.max() * by_kernel,
            "step": np.median(steps) * ONES,
            "first_step": steps[0] * ONES,
            "weight": ONES,
            "first_weight": ONES,
            "was_constant": ONES < 0,
            "distance": step[: part.stop].sum() / 2 * ONES,
            "dead_share": (kernel_gradients == 0) * 1.0,
            "unmoved_share": 0 * ONES,
            "agreement": 0.2 * ONES,
        }
        series = rate[part], loss[part], norms, steps * np.sqrt(300)
        journal.add_window(Window(start, *series, **values | window))
    journal.epochs += epochs
    defaults = {"is_kernel": ONES > 0, "is_half": ONES < 0, "epsilon": 1e-7}
    optimizer_facts = Optimizer(NAMES, 100 * ONES, **defaults | (optimizer or {}))
    setup_facts = Setup(**{"baseline_loss": 1.0, "unused": ()} | (setup or {}))
    return Training(journal, optimizer_facts, setup_facts, updates, is_over)


def examine(before=(), skips=None, **options):
    """Return the findings for `training(**options)`, given those found `before`."""
    run = training(**options)
    return Engine().examine(list(before), setup=run.setup, training=run, skips=skips)


def output(**changes):
    """Return set-up facts of a sound softmax over ten classes, with any `changes`."""
    defaults = {"shape": (), "rows": 500, "is_complete": True, "low": 0, "high": 9}
    defaults |= {"centre": 4, "spread": 3, "is_whole": True, "distinct": 10}
    targets = Targets(
        **defaults | changes.pop("targets", {}), empty=0, several=0, unnormalized=0
    )
    fields = {"loss": "sparse_categorical_crossentropy", "from_logits": False}
    fields |= {"shape": (10,), "low": 0, "high": 1, "is_distribution": True}
    return {"outputs": [Output("", targets=targets, **fields | changes)]}


def entry(size):
    """Return set-up facts of inputs that reach the first layer at this size."""
    first = Entry("first", 0, 3 * size, size, size, size, is_frozen=False)
    return {"inputs": Inputs(False, 0, 3 * size), "entries": [first]}


def signal(inputs, *stages, first=None, **more):
    """Return set-up facts with probes of these skills, where 0 is chance.

    `inputs` is the skill on the inputs, and `stages` on each layer's output. The last
    stage is the model's own. `first` is every layer's skill with the initial weights.
    """

    def score(skill):
        return None if skill is None else Score(skill, 40 * skill**0.5)

    layers = [
        LayerScore(f"layer_{i}", "weighted", "relu", 32, False, score(x), score(first))
        for i, x in enumerate(stages)
    ]
    scores = ProbeScores(
        400, 1000, "", score(inputs), score(stages[-1]), layers, **more
    )
    return output() | {"signal": scores}


def epochs(losses, validation):
    """Return the logs of epochs of 50 updates, with these losses."""
    pairs = enumerate(zip(losses, validation, strict=True), 1)
    return [
        {"epoch": i, "step": 50 * i, "loss": a, "val_loss": b} for i, (a, b) in pairs
    ]


def at(update, value, otherwise):
    """Return a series that is `value` at one update, and `otherwise` elsewhere."""
    return lambda t: np.where(t == update, value, otherwise)


def after(update, value, before):
    """Return a series that is `before` up to an update, and `value` after it."""
    return lambda t: np.where(
        t > update, value, before(t) if callable(before) else before
    )
