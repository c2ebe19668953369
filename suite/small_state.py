"""Print how much of float32's progress a rule makes with its state in bfloat16."""

import functools

from keras_adamtype import AdaGrad, Adam, AMSGrad
from suite.families import FAMILIES
from suite.guard.training import Case, train

LONG = 20_000


def share_of_progress(name, rule, rate, updates):
    """Return how far the loss falls with bfloat16 state, over how far with float32."""
    full, small = (
        train(name, functools.partial(rule, state_dtype=dtype), [Case(rate)], updates)
        for dtype in ("float32", "bfloat16")
    )
    first = full.losses[..., 0].mean()
    return (first - small.final.mean()) / (first - full.final.mean())


def main(args):
    runs = [(k, AMSGrad, 3e-3, f.updates) for k, f in FAMILIES.items() if not f.score]
    for name in ("long_run", "margin"):
        runs += [(name, Adam, 1e-3, LONG), (name, AdaGrad, 0.05, LONG)]
    for name, rule, rate, updates in runs:
        share = share_of_progress(name, rule, rate, updates)
        print(f"{name}, {rule.__name__}, {updates:,} updates: {share:.2%}", flush=True)
