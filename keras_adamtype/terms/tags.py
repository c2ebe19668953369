"""The names under which variables appear in TensorBoard's tags."""

import re
from collections import Counter

import keras

from keras_adamtype.records.updates import is_a_bias

_AUTOMATIC_NAME = re.compile(
    r"(?P<direction>forward_|backward_|)(?P<kind>.+?)(?:_(?P<number>[0-9]+))?"
)


def tag_names(paths: list[str], layer_names: list[str]) -> dict[str, str]:
    """Return the paths with Keras' automatic suffixes counted from 0 in this model.

    The layers of a class keep their own names if one would otherwise take another's,
    or if the user has evidently numbered them. So no two paths get the same tag.
    """
    kinds, classes = set(), [keras.Layer]
    while classes:
        kinds.add(classes[-1].__name__.replace("_", "").lower())
        classes += classes.pop().__subclasses__()
    names = {*layer_names, *(name for path in paths for name in path.split("/"))}
    by_kind: dict[str, list[re.Match[str]]] = {}
    for match in map(_AUTOMATIC_NAME.fullmatch, names):
        if match and match["kind"].replace("_", "") in kinds:
            by_kind.setdefault(match["kind"], []).append(match)
    new: dict[str, str] = {}
    for matches in by_kind.values():
        renamed = _renumbered(matches)
        if names.isdisjoint(renamed.values()):
            new |= renamed
    return {path: "/".join(new.get(x, x) for x in path.split("/")) for path in paths}


def _renumbered(matches: list[re.Match[str]]) -> dict[str, str]:
    """Return the names of one class of layers that change when counted from 0."""
    # Keras never writes `dense_0` or `dense_01`.
    if any(x["number"] and x["number"].startswith("0") for x in matches):
        return {}
    numbers = sorted({int(x["number"] or 0) for x in matches})
    suffixes = {n: f"_{rank}" if rank else "" for rank, n in enumerate(numbers)}
    new = {
        x[0]: x["direction"] + x["kind"] + suffixes[int(x["number"] or 0)]
        for x in matches
    }
    return {name: tag for name, tag in new.items() if tag != name}


def dead_unit_names(variable_names: list[str]) -> dict[str, str]:
    """Name each bias after its layer, or after itself where the layer has several."""
    layers = {x: x.rpartition("/")[0] or x for x in variable_names if is_a_bias(x)}
    counts = Counter(layers.values())
    return {x: layer if counts[layer] == 1 else x for x, layer in layers.items()}
