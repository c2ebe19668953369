"""What the inputs hold, and what of that reaches the first weights."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.diagnosis.facts.setup import FEWEST_ROWS, Entry, Flaw, Inputs, Shift
from keras_adamtype.diagnosis.measure import scanning
from keras_adamtype.diagnosis.measure.data import View
from keras_adamtype.diagnosis.measure.layers import (
    ModelSurvey,
    PassSummary,
    is_small,
    weights_of,
)
from keras_adamtype.diagnosis.model import arrays

_DENSE = 0.9  # of a column's values are not zero
_REACHED = 0.01  # of a sentinel's size, after any scaling inside the model
_PROPORTIONAL = keras.activations.linear, keras.activations.relu
_NORMALIZING = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
)


def inputs_of(view: View, survey: ModelSurvey | None) -> Inputs | None:
    each = [scan for name, scan in view.scans.items() if name.startswith("x")]
    if not (scans := [scan for scan in each if scan]):
        return None
    is_constant = len(scans) == len(each) and all(s.is_constant for s in scans)
    flaw = next((scan.flaw for scan in scans if scan.flaw), None)
    return Inputs(
        is_constant and view.rows >= FEWEST_ROWS,
        min(scan.low for scan in scans),
        max(scan.high for scan in scans),
        flaw if flaw and survey and _gets_through(flaw, view, survey) else None,
    )


def _gets_through(flaw: Flaw, view: View, survey: ModelSurvey) -> bool:
    """A model may mask or impute, and an id may well be 9999."""
    assert view.flawed
    seen = survey(view.flawed)
    if not math.isfinite(flaw.value):
        # A ReLU can hide it from the outputs.
        values = *seen.inputs, np.array([each.mean for each in seen.figures])
        return not all(np.isfinite(each).all() for each in values)
    return any(
        np.abs(columns[2:4]).max() > _REACHED * abs(flaw.value)
        for layer, columns in zip(survey.inputs, seen.inputs, strict=True)
        if not _looks_up(layer, columns)
    )


def entries_of(
    view: View, survey: ModelSurvey, passes: list[PassSummary]
) -> list[Entry]:
    """A column that stays as it is when the weights change comes from the data."""
    random, layers = np.random.default_rng(0), survey.called
    last = max((layers.index(each) for each in survey.inputs), default=0)
    changed = {
        id(v): _halved(v, random.uniform(0.01, 0.02))
        for layer in layers[:last]
        for v in weights_of(layer)
        if "float" in v.dtype and is_small(v)
    }
    after = (
        survey(view.batches[0], changed, layers[:last], 0.5) if last else passes[0]
    ).inputs
    entries, rows = [], sum(arrays.length(batch.x) for batch in view.batches)
    for i, layer in enumerate(survey.inputs):
        is_raw = (passes[0].inputs[i] == after[i]).all(0) & (after[i][4] > 0)
        columns = np.stack([each.inputs[i] for each in passes]).astype("float64")
        if isinstance(layer, _NORMALIZING) or _looks_up(layer, columns[0]):
            continue
        # The median over the batches, which one outlier cannot move.
        middle = np.sort(columns[..., is_raw], 0)[(len(passes) - 1) // 2]
        if middle.size and np.isfinite(middle).all():
            entry = _entry(layer, middle, columns[..., is_raw], rows)
            is_normalized = _is_normalized(layer, layers[layers.index(layer) + 1 :])
            entries.append(dataclasses.replace(entry, is_normalized=is_normalized))
    return entries


def _halved(variable: Any, shift: float) -> np.ndarray:
    # On the host, as JAX would compile each operation for each shape.
    values = arrays.on_the_host(variable.value) / 2
    values += shift
    return np.asarray(values, variable.dtype)


def _entry(layer: Any, middle: np.ndarray, each: np.ndarray, rows: int) -> Entry:
    mean, variance, low, high, used = middle
    spreads = np.sqrt(variance[(used > _DENSE) & (high > low) & (rows >= FEWEST_ROWS)])
    return Entry(
        layer.path or layer.name,
        float(np.nanmin(each[:, 2])),
        float(np.nanmax(each[:, 3])),
        math.sqrt((mean**2 + variance).max()),
        float(spreads.max(initial=0)),
        float(spreads.min(initial=math.inf)),
        not layer.trainable,
    )


def _is_normalized(layer: Any, later: list[Any]) -> bool:
    is_proportional = getattr(layer, "activation", None) in _PROPORTIONAL
    return is_proportional and any(isinstance(x, _NORMALIZING) for x in later[:1])


def _looks_up(layer: Any, columns: np.ndarray) -> bool:
    """Whether the inputs are ids, and the layer has a row for each."""
    table, extremes = weights_of(layer)[0].shape, columns[2:4]
    is_table = len(table) == 2 and extremes.max() < table[0] != columns.shape[1]
    are_ids = is_table and extremes.min() >= 0 and not (extremes % 1).any()
    return isinstance(layer, keras.layers.Embedding) or bool(are_ids)


def shift_between(view: View, validation: Any) -> Shift | None:
    """Return the input whose validation values are the most unlike its others."""
    others, shifts = dict(scanning.named(validation, "x")), []
    batches = [dict(scanning.named(batch.x, "x")) for batch in view.batches]
    for name in batches[0].keys() & others.keys():
        if not arrays.are_dense([others[name], batches[0][name]]):
            continue
        pair = np.concatenate([each[name] for each in batches]), others[name]
        if min(map(len, pair)) >= FEWEST_ROWS and pair[1].dtype.kind in "fiu":
            means, spreads = (
                (float(f(pair[0], dtype="float64")), float(f(pair[1], dtype="float64")))
                for f in (np.mean, np.std)
            )
            shifts.append(Shift(name, means, spreads))
    return max(shifts, key=lambda each: each.excess, default=None)
