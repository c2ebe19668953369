"""Keeps measurements with a model, so that its next `fit` need not repeat them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from keras_adamtype.backend.patches import model_cache
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.measure.fingerprints import Fingerprints
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.measure.probing import ProbeCache
from keras_adamtype.diagnosis.measure.ranges import Range
from keras_adamtype.diagnosis.measure.survey import ModelSurvey
from keras_adamtype.diagnosis.model.passes import ForwardPass


class SoundArrays(NamedTuple):
    """The facts of arrays in which a whole `fit` found nothing wrong."""

    key: tuple[Any, ...]  # `ArraySample.cache_key`
    setup: Setup
    heads: list[Head]
    fingerprints: Fingerprints


@dataclass
class MeasurementCache:
    """The compiled passes and the findings that hold until a model is recompiled."""

    model_key: Any = None  # the loss and the variables to which the rest belongs
    survey: ModelSurvey | None = None
    ranges: list[Range] | None = None
    # By the `training` flag.
    loss_passes: dict[bool, ForwardPass] = field(default_factory=dict)
    sound_arrays: SoundArrays | None = None
    probes: ProbeCache = field(default_factory=ProbeCache)
    has_sound_metrics: bool = False


@dataclass
class _Holder:
    """What stays on the model while its cache is replaced."""

    cache: MeasurementCache = field(default_factory=MeasurementCache)


def open_cache(model: keras.Model) -> MeasurementCache:
    """Return a model's cache, emptied if its loss or its variables have changed."""
    # The first metric tracks the loss, and each `compile` makes a new one.
    key = model.metrics[:1], [(id(v), v.trainable) for v in model.variables]
    holder = model_cache(model, _Holder)
    if holder.cache.model_key != key:
        holder.cache = MeasurementCache(key)
    return holder.cache
