"""Copies TensorFlow's stateful objects, and keeps its global generators apart."""

import contextlib
import copy
import inspect
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.ops import stateful_random_ops

from keras_adamtype.backend.keras_copying import checkpoint_links
from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.protocol import Copier, Variable

_MUTABLE_TABLES = (
    tf.lookup.experimental.MutableHashTable,
    tf.lookup.experimental.DenseHashTable,
)
_PRIVATE_SEED = "keras_adamtype"


def copy_foreign(original: Any, copier: Copier) -> Any:
    if isinstance(original, tf.Variable):
        if tf.inside_function():
            # No variable can be made here. `compile_pass` runs the graph on copies.
            return original
        copier.variables.append(duplicate := copy.deepcopy(original))
        return duplicate
    if isinstance(original, tf.types.experimental.PolymorphicFunction):
        return _copy_traced_function(original, copier)
    if isinstance(original, _MUTABLE_TABLES):
        return copier.unavailable("a mutable lookup table")
    if isinstance(original, tf.Module | tf.random.Generator):
        return copier.copy_instance(original, **checkpoint_links(original))
    if isinstance(original, tf.__internal__.tracking.TrackableDataStructure):
        # A `tf.Module` wraps its containers in these.
        return _copy_wrapped_container(original, copier)
    return NotImplemented


def copy_variable(original: Variable, copier: Copier, is_read_only: bool) -> Variable:
    """TensorFlow shares the memory until one of the two is written to."""
    value = copier.remember(original.value, copy.deepcopy(original.value))
    return copier.copy_instance(original, _value=value, **checkpoint_links(original))


def without_traces(function: Any) -> Any:
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        return function._clone(function.python_function)
    return function


def _copy_traced_function(original: Any, copier: Copier) -> Any:
    """Return a `tf.function` that has no traces, and calls the copies."""
    function = original.python_function
    method = inspect.unwrap(function, stop=inspect.ismethod)
    if inspect.ismethod(method) and hasattr(method.__self__, "weakrefself_target__"):
        # A traced method reaches its instance through a weak reference.
        owner = method.__self__.weakrefself_target__()
        function = types.MethodType(method.__func__, owner)
    return original._clone(copier.copy(function))


def _copy_wrapped_container(original: Any, copier: Copier) -> Any:
    if isinstance(original, dict):
        return copier.copy(dict(original))
    if isinstance(original, list):
        return copier.copy(list(original))
    return copier.copy(getattr(original, "__wrapped__", tuple(original)))


@contextlib.contextmanager
def private_generator() -> Iterator[None]:
    """Give eager random operations other seeds than the user's own will get.

    TensorFlow keeps a kernel, and with it a counter, for each seed that it has seen.
    """
    shared = stateful_random_ops.global_generator
    with contextlib.ExitStack() as undo:
        if tf.executing_eagerly():
            seeds = random.Random(_PRIVATE_SEED)
            undo.enter_context(patched(eager_context.context(), _rng=seeds))
        if tf.executing_eagerly() and shared is not None:
            own = tf.random.Generator(copy_from=shared)
            undo.enter_context(patched(stateful_random_ops, global_generator=own))
        yield


@contextlib.contextmanager
def rewinding_generator() -> Iterator[Callable[[], None]]:
    with private_generator():
        yield lambda: None
