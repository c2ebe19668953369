"""What happens around a Keras training step."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.types import Tensor, Variable

forward_state = keras_private.forward_state
keeping_randomness = contextlib.nullcontext


def between(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    return last(first(), step(*arguments))


def peek(model: Any, is_wrapped: bool, *arguments: Any) -> tuple[list[Any], Any]:
    if is_wrapped:
        return [], arguments
    # `iter` would start a distributed iterator again.
    calls = iter(lambda: next(arguments[0]), None)
    batches = list(itertools.islice(calls, model.steps_per_execution))
    if not batches:
        raise StopIteration
    local = model.distribute_strategy.experimental_local_results
    return [local(batch)[0] for batch in batches], (iter(batches),)


def overwrite(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def written_by(functions: Iterable[Any], variables: list[Variable]) -> set[int] | None:
    kind = type(tf.function(abs))
    found = (each for each in functions if type(each) is kind)
    if not (traces := [x for f in found for x in f._list_all_concrete_functions()]):
        return None
    graph = traces[-1].graph
    read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    only_read = {id(graph.inputs[i]) for i in read}
    written = {
        id(outer) for outer, inner in graph.captures if id(inner) not in only_read
    }
    return {
        id(v)
        for v in variables
        if id(getattr(v.value, "values", [v.value])[0].handle) in written
    }


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)
    # Variables, so that no graph folds the gradients as constants.
    held = [tf.Variable(g) for g in gradients]

    def update() -> Any:
        optimizer.apply([g.value() for g in held], weights)
        return tf.convert_to_tensor(optimizer.iterations)

    compiled: Callable[[], Any] = tf.function(update, autograph=False)
    return compiled
