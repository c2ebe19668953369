"""A small model with BatchNormalization and dropout, on batches that can be spoilt."""

import keras
import numpy as np
from keras import layers

from keras_adamtype import ConvergenceMonitor
from tests import helpers as h

BATCH, BATCHES = 8, 40
X, Y = h.regression_data(BATCH * BATCHES)


def model_with(optimizer, is_normalized=True, **options):
    keras.utils.set_random_seed(0)
    middle = [layers.BatchNormalization(), layers.Dropout(0.1, seed=1)] * is_normalized
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(8), *middle, layers.Dense(2)]
    )
    model.compile(optimizer, "mse", **options)
    return model


def spoilt(values, batches, fault=np.nan):
    """Return a copy with `fault` in the first sample of these batches, from 1."""
    values = values.copy()
    values[(np.array(batches) - 1) * BATCH] = fault
    return values


def without(lost):
    """Return the data less these batches."""
    kept = ~np.isin(np.arange(len(X)) // BATCH + 1, lost)
    return X[kept], Y[kept]


def recovering(folder, **options):
    return ConvergenceMonitor(folder, **{"verbose": False, "recover": True, **options})


def fit(model, x, y, *callbacks, **options):
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, callbacks=list(callbacks), **options).history


def state_of(model):
    return h.flat([*model.variables, *model.optimizer.variables])
