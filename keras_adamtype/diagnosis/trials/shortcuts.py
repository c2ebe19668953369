"""Finds what a good score hides: an output that depends on what it must not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import layers, ops

from keras_adamtype.diagnosis.checks.engine import Evidence
from keras_adamtype.diagnosis.measure.layers import is_dense_float, outside_loops
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, predict

# Of a value's size. A GPU's rounding stays below.
_MOVED = 1e-3
# Of the targets' variance: less than a real measurement would leave unexplained.
_GIVEN_AWAY, _FEWEST_ROWS = 1e-3, 32
_MAKE_IT_CAUSAL = {
    layers.MultiHeadAttention: "Call it with `use_causal_mask=True`.",
    layers.GroupQueryAttention: "Call it with `use_causal_mask=True`.",
    layers.Attention: "Call it with `use_causal_mask=True`.",
    layers.Bidirectional: "Use the recurrent layer without `Bidirectional`.",
    layers.Conv1D: 'Give it `padding="causal"`.',
}


class _FirstRow:
    """Reads one number for each place of the first row, from each layer's output."""

    def __init__(self, model: Any, x: Any) -> None:
        self._model = model
        self._layers: list[Any] = []
        self._pass = ForwardPass(model, self._traced)
        self._plain = self._pass(Batch(x))

    def _traced(self, copy: ModelCopy, batch: Batch) -> list[Any]:
        found, rows = [], arrays.length(batch.x)

        def note(layer: Any, result: Any) -> None:
            x = next(filter(ops.is_tensor, arrays.leaves(result)), None)
            if x is not None and is_dense_float(x) and x.shape[0] == rows:
                places = x.shape[1] if len(x.shape) > 2 else 1
                row = ops.reshape(ops.cast(x[0], "float32"), (places, -1))
                # Uneven weights, as a softmax or a normalization has a constant sum.
                weights = ops.cos(ops.arange(row.shape[1], dtype="float32") ** 2)
                found.append((layer, [ops.sum(row * weights, 1), ops.norm(row)]))

        def observe(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            note(layer, result := call(*arguments, **options))
            return result

        copy.tap_calls(outside_loops(self._model)[1:], observe)
        note(self._model, predict(copy, batch))
        self._layers = [layer for layer, _ in found]
        return [values for _, values in found]

    @np.errstate(all="ignore")
    def moved_by(self, x: Any, places: int = 1, of: int | None = None) -> list[Any]:
        """Return the layers whose first `places` move, if the model's output does."""
        shares = [
            np.abs(new - old)[: places if of else None].max() * len(old) ** 0.5 / size
            if of in (None, len(old))
            else 0
            for (old, size), (new, _) in zip(
                self._plain, self._pass(Batch(x)), strict=True
            )
        ]
        # Untrained layers pass on little of a change, so the output need hardly move.
        if not (shares and shares[-1] > 0):
            return []
        pairs = zip(self._layers, shares, strict=True)
        return [layer for layer, share in pairs if share > _MOVED]


def find(model: Any, batches: list[Batch]) -> Iterator[tuple[str, Evidence]]:
    """Yield each one's kind and evidence."""
    x, y, _ = batches[0]
    if not arrays.are_dense([x, y]) or arrays.length(x) < 2:
        return
    if seen := _column_with_the_target(batches):
        yield "target_in_inputs", seen
    reader = _FirstRow(model, x)
    if reader.moved_by(x):
        # It draws random numbers, so any change would seem to move it.
        return
    alone = arrays.mapped(lambda each: each[np.minimum(np.arange(len(each)), 1)], x)
    if moved := reader.moved_by(alone):
        todo = "Print its output for one row in two batches, and check each `axis`."
        if isinstance(moved[0], layers.BatchNormalization):
            todo = "Call it without `training=True`."
        message = (
            f"A row's prediction changes with the other rows of its batch, from "
            f"{moved[0].name} on. So it depends on the batch size and the order."
        )
        yield "rows_mixed", Evidence(message, todo, layers=[moved[0].name])
    elif (tokens := _shifted_targets(x, y)) is not None:
        length, other = tokens.shape[1], tokens.copy()
        other[0, length // 2 :] = tokens[1:].reshape(-1, *tokens.shape[2:])[
            length // 2 : length
        ]
        changed = arrays.mapped(lambda each: other if each is tokens else each, x)
        if moved := reader.moved_by(changed, length // 2, length):
            yield "sees_the_future", _of_the_future(moved)


def _of_the_future(moved: list[Any]) -> Evidence:
    # A layer's own inner layers return before it does.
    known = (x for x in moved if type(x) in _MAKE_IT_CAUSAL)
    layer = next((x for x in known if moved[0] in outside_loops(x)), moved[0])
    return Evidence(
        f"The targets are the sequence's next values, and {layer.name} sees later "
        "places. The model reads its answers, which it cannot do when it generates.",
        _MAKE_IT_CAUSAL.get(type(layer), "Mask the later places in it."),
        layers=[layer.name],
    )


def _shifted_targets(x: Any, y: Any) -> np.ndarray | None:
    """Return the input whose next values are the targets, if there is one."""
    for given in arrays.leaves(x):
        for targets in arrays.leaves(y):
            if targets.ndim == given.ndim + 1 and targets.shape[-1] > 1:
                targets = targets.argmax(-1)
            if given.ndim > 1 and given.shape[1] > 1 and given.size == targets.size:
                # Padding may begin a place sooner in the inputs.
                is_next = given[:, 1:] == targets.reshape(given.shape)[:, :-1]
                is_new = (given[:, 1:] != given[:, :-1]) & (given[:, 1:] != 0)
                if is_new.any() and is_next[is_new].all():
                    return np.asarray(given)
    return None


@np.errstate(all="ignore")
def _column_with_the_target(batches: list[Batch]) -> Evidence | None:
    x, y, _ = batches[0]
    is_table = isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "fiub"
    if not (is_table and isinstance(y, np.ndarray) and x.shape[1] > 2):
        return None
    x, y = (
        np.concatenate(each, dtype="float64")
        for each in [*zip(*batches, strict=True)][:2]
    )
    is_one_hot = y.ndim == 2 and y.shape[1] > 1 and (y.sum(1) == y.max(1)).all()
    y = y.argmax(1) if is_one_hot else y
    if y.size != len(x) or len(x) < _FEWEST_ROWS:
        return None
    match = (
        (y.ravel() - y.mean()) @ (x - x.mean(0)) / len(x) / y.std() / x.std(0)
    ) ** 2
    # In a smooth series, several of the last values come near the next.
    if len(columns := np.flatnonzero(match > 1 - _GIVEN_AWAY)) == 1:
        message = (
            f"Column {columns[0]} of `x` gives the target away: it is a copy of it."
        )
        return Evidence(message, f"Use `x = np.delete(x, {columns[0]}, 1)`.")
    return None
