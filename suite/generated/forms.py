"""The forms in which `fit` takes data. Each returns its arguments for some arrays."""

import importlib.util
import io

import keras
import numpy as np
import pandas as pd

BACKEND = keras.backend.backend()
BATCH = 8
_HAS_TF = importlib.util.find_spec("tensorflow") is not None
IN_ORDER = {"batch_size": BATCH, "shuffle": False}


class Reusing(keras.utils.PyDataset):
    """It fills one buffer, and shuffles in place as each epoch begins."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x))
        self.buffer = np.zeros_like(x[:BATCH])

    def __len__(self):
        return len(self.x) // BATCH

    def on_epoch_begin(self):
        np.random.shuffle(self.order)

    def __getitem__(self, i):
        rows = self.order[i * BATCH :][:BATCH]
        self.buffer[:] = self.x[rows]
        # TensorFlow and JAX read ahead, so that `fit` itself needs a copy.
        return self.buffer if BACKEND == "torch" else self.buffer.copy(), self.y[rows]


def _h5py(x, y):
    import h5py

    file = h5py.File(io.BytesIO(), "w")
    file["x"], file["y"] = x, y
    return {"x": file["x"], "y": file["y"], **IN_ORDER}


def _sparse(x, y):
    import scipy.sparse

    return {"x": scipy.sparse.coo_matrix(x), "y": y, **IN_ORDER}


def _tensors(x, y):
    import tensorflow as tf

    return {
        "x": keras.tree.map_structure(tf.constant, x),
        "y": tf.constant(y),
        **IN_ORDER,
    }


def _augmented(x, y):
    import tensorflow as tf

    augment = keras.layers.RandomBrightness(0.1, (-9, 9), seed=1)

    def noisy(x, y):
        return augment(x[:, None, :, None], training=True)[:, 0, :, 0], y

    rows = tf.data.Dataset.from_tensor_slices((x, y))
    # Or the iterator that Keras builds the model from reads ahead by chance, and draws.
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    batches = rows.batch(BATCH, drop_remainder=True).map(noisy)
    return {"x": batches.with_options(options)}


def _loader(x, y):
    import torch

    rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return {"x": torch.utils.data.DataLoader(rows, BATCH, shuffle=True)}


FORMS = {
    "arrays": lambda x, y: {"x": x.astype("float64"), "y": y, **IN_ORDER},
    "split": lambda x, y: {"x": x, "y": y, "validation_split": 0.5, **IN_ORDER},
    "split beside validation data": lambda x, y: {
        **FORMS["split"](x, y),
        "validation_data": (-x[:BATCH], -y[:BATCH]),
    },
    "data frame": lambda x, y: {"x": pd.DataFrame(x), "y": pd.DataFrame(y), **IN_ORDER},
    "h5py": _h5py,
    "coo_matrix": _sparse,
    "PyDataset": lambda x, y: {"x": Reusing(x, y), "shuffle": False},
    **({"tf.Tensor": _tensors, "augmented tf.data": _augmented} if _HAS_TF else {}),
    **({"DataLoader": _loader} if BACKEND == "torch" else {}),
}
