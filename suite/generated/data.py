"""Makes a program's data, as the arguments of `fit`."""

import itertools

import keras
import numpy as np

from suite.generated.forms import BATCH, FORMS, IN_ORDER

VOCABULARY = 10
_BATCHES, _LONGEST = 5, 4
# The options that `forms` makes, under its own names.
_FORM_OF = {
    "data_frame": "data frame",
    "h5py": "h5py",
    "coo_matrix": "coo_matrix",
    "tf_tensors": "tf.Tensor",
    "shuffling_py_dataset": "PyDataset",
    "augmented_tf_data": "augmented tf.data",
}


class Listed(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, i):
        return self.batches[i]


def arrays(chosen, rows=_BATCHES * BATCH, seed=0):
    """Return inputs, and targets that can be learnt from them."""
    rng = np.random.default_rng(seed)
    if chosen["inputs"] in ("rows", "dicts"):
        x = features = rng.normal(size=(rows, 3)).astype("float32")
    else:
        lengths = rng.integers(2, _LONGEST + 1, (rows, 1))
        x = rng.integers(1, VOCABULARY, (rows, _LONGEST), "int32")
        x[np.arange(_LONGEST) >= lengths] = 0
        features = (x[:, :2].astype("float32") - 5) / 3
    y = features[:, :2] + 0.1 * rng.normal(size=(rows, 2)).astype("float32")
    if chosen["target"] == "classes":
        y = y.argmax(1).astype("int32")
    if chosen["inputs"] == "dicts":
        x = {"first": x[:, :1], "rest": x[:, 1:]}
    if chosen["inputs"] == "ragged":
        import tensorflow as tf

        x = tf.RaggedTensor.from_tensor(x, padding=0)
    return x, y


def fit_arguments(chosen):
    """Return the training and validation data, newly made."""
    arguments = _training_data(chosen, *arrays(chosen))
    if chosen["validation"] == "validation_split":
        arguments["validation_split"] = 1 / _BATCHES
    elif chosen["validation"] == "validation_data":
        arguments["validation_data"] = arrays(chosen, BATCH, seed=1)
    return arguments


def _training_data(chosen, x, y):
    form = chosen["data"]
    if form in _FORM_OF:
        return FORMS[_FORM_OF[form]](x, y)
    if form == "tf_data":
        import tensorflow as tf

        rows = tf.data.Dataset.from_tensor_slices((x, y))
        return {"x": rows.batch(BATCH, drop_remainder=True), "shuffle": False}
    if form == "data_loader":
        import torch

        rows = [(_rows(x, i), y[i]) for i in range(len(y))]
        return {"x": torch.utils.data.DataLoader(rows, BATCH, shuffle=True)}
    if form == "py_dataset":
        return {"x": Listed(_batches(chosen, x, y)), "shuffle": False}
    if form == "generator":
        endless = (batch for batch in itertools.cycle(_batches(chosen, x, y)))
        return {"x": endless, "steps_per_epoch": _BATCHES + 1, "shuffle": False}
    others = {
        "arrays": {},
        "shuffled_arrays": {"shuffle": True},
        "sample_weights": {"sample_weight": np.linspace(0, 2, len(y), dtype="float32")},
        "class_weights": {"class_weight": {0: 0.5, 1: 2.0}},
    }
    return {"x": x, "y": y, **IN_ORDER, **others[form]}


def _rows(x, rows):
    return keras.tree.map_structure(lambda array: array[rows], x)


def _batches(chosen, x, y):
    batches = []
    for i in range(_BATCHES):
        rows = slice(i * BATCH, (i + 1) * BATCH)
        inputs = _rows(x, rows)
        if chosen["inputs"] == "several_lengths" and i % 2:
            inputs = inputs[:, :-1]
        batches.append((inputs, y[rows]))
    return batches
