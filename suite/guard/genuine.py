"""Clean data whose rare rows have gradients far above the rest."""

import numpy as np
from keras import losses, ops

from suite import data, models
from suite.families import Family


def rare_class(share):
    """The top `share` of a smooth function, with balanced class weights."""
    x, y = data.table(5, 0.05)
    return _balanced(x, y > np.quantile(y, 1 - share))


def rare_digit():
    x, y = data.flat_digits()
    rows = np.r_[np.flatnonzero(y != 7), np.flatnonzero(y == 7)[:5]]
    return _balanced(x[rows], y[rows, None] == 7)


def _balanced(x, is_rare):
    share = np.where(is_rare, is_rare.mean(), 1 - is_rare.mean())
    return x, np.hstack([is_rare, 0.5 / share])


def weighted_loss(y, logit):
    bits = losses.binary_crossentropy(y[:, :1], logit, from_logits=True)
    return ops.mean(y[:, 1] * bits)


def rare_amounts(usual, amount, share=1e-3):
    x, y = data.table(5, 0.05)
    return x, usual + amount * (y > np.quantile(y, 1 - share))


def heavy_tail(draw):
    x, y = data.table(5, 0.05)
    return x, np.exp(y) * draw(np.random.default_rng(0), y.shape)


def _classes(rows):
    return Family(models.small_classifier, rows, lambda: weighted_loss, 0)


def _amounts(rows):
    return Family(models.regression, rows, losses.MeanSquaredError, 0)


GENUINE = {
    "rare_class": _classes(lambda: rare_class(1e-3)),
    "rare_thousands": _amounts(lambda: rare_amounts(1.0, 1e3)),
    "very_rare_class": _classes(lambda: rare_class(2e-4)),
    "rare_digit": _classes(rare_digit),
    "lognormal": _amounts(lambda: heavy_tail(lambda r, n: r.lognormal(0, 2.5, n))),
    "pareto": _amounts(lambda: heavy_tail(lambda r, n: r.pareto(1.2, n))),
    "claims": _amounts(lambda: rare_amounts(0.0, 1e5)),
    "jackpots": _amounts(lambda: rare_amounts(0.0, 3e6, 2e-3)),
}
