"""`Inspector`: gathers the facts of one `fit`'s set-up."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.distribution import ModelParallel

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import (
    callbacks_of,
    has_own_step,
    inner_optimizers,
    rate_setters,
)
from keras_adamtype.backend.patches import model_cache
from keras_adamtype.backend.protocol import Context
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.setup import Modes, Output, Setup
from keras_adamtype.diagnosis.facts.training import FAR_SHARE, Training
from keras_adamtype.diagnosis.measure import baseline, inputs, outputs
from keras_adamtype.diagnosis.measure.baseline import LossRange
from keras_adamtype.diagnosis.measure.data import (
    VALIDATION_ROWS,
    Arrays,
    Stream,
    View,
    validation_inputs,
    validation_prints,
)
from keras_adamtype.diagnosis.measure.layers import (
    ModelSurvey,
    PassSummary,
    Range,
    noise_layers,
    ranges_of,
    unused,
)
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.measure.probe_layers import activation_of
from keras_adamtype.diagnosis.measure.probing import ProbeCache, ProbeSchedule
from keras_adamtype.diagnosis.measure.scanning import Fingerprints
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.batches import Batches
from keras_adamtype.diagnosis.model.building import build_layers
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, loss_of
from keras_adamtype.diagnosis.model.state import layers_with_statistics
from keras_adamtype.failsafe import Failsafe, NotApplicable, may_not_apply
from keras_adamtype.records.updates import LONG_WINDOW

_REPRESENTATIVE_ROWS = 500  # of a stream
_SETTLED_STATISTICS = 1000  # updates


@dataclasses.dataclass
class _Cache:
    """What a further `fit` of the model need not find out again."""

    compiled: Any = None  # the loss and the variables to which the rest belongs
    survey: ModelSurvey | None = None
    ranges: list[Range] | None = None
    # By `training`.
    losses: dict[bool, ForwardPass] = dataclasses.field(default_factory=dict)
    # Arrays in which a whole `fit` found nothing wrong, and their facts.
    sound: tuple[Any, Setup, list[Head], Fingerprints] | None = None
    probes: ProbeCache = dataclasses.field(default_factory=ProbeCache)
    has_sound_metrics: bool = False


class Inspector:
    """Measures the model and the data, before and during `fit`.

    Attributes:
        setup: What is known so far.
        fault: The first error that kept something from being checked.
    """

    def __init__(
        self, model: Any, data: Batches, failsafe: Failsafe, will_train: bool = False
    ) -> None:
        self._failsafe = failsafe
        self._model, self._data, self._will_train = model, data, will_train
        shapes = [x.shape for x in getattr(model, "inputs", None) or ()]
        self._has_fixed_batch = not shapes or any(x[0] is not None for x in shapes)
        self._view: View = Stream(self._has_fixed_batch)
        self._cache = _Cache()
        self._passes: list[PassSummary] = []
        self.heads: list[Head] = []
        self._validation: Any = None
        self._validation_prints = Fingerprints()
        self._probes: ProbeSchedule | None = None
        self._described_rows = self._compared_at = self._loss_count = 0
        self._has_sought_unused = self._is_cached = self._has_checked_leakage = False
        self.fault: Exception | None = None
        self.setup = Setup(**fit_settings(model, data.arguments))

    @property
    def has_sample(self) -> bool:
        return bool(self._view.batches)

    @property
    def _is_split(self) -> bool:
        """Whether several processes hold the model, so that none may call it alone."""
        is_parallel = isinstance(keras.distribution.distribution(), ModelParallel)
        return is_parallel and ops.has_peers(
            keras_private.strategy(self._model.optimizer)
        )

    @property
    def wants_validation(self) -> bool:
        is_given = self._data.arguments.get("validation_data") is not None
        return is_given and self._validation is None and self.has_sample

    def take_arrays(self) -> bool:
        """Inspect a sample, and return True, if the data can be read out of turn."""
        with self._trying("the validation data"):
            self._validation = validation_inputs(self._data)
        if not self._data.arrays:
            return False
        strategy = keras_private.strategy(self._model.optimizer)
        replicas = strategy.num_replicas_in_sync if strategy else 1
        with self._trying("the data"):
            self._view = Arrays(self._data, self._has_fixed_batch, replicas)
            if self._load_cached(self._view):
                return True
        self._read_arrays()
        return True

    def take(self, batch: Any) -> bool:
        """Inspect a batch on its way to the model. Return whether more are wanted.

        None ends the stream.
        """
        stream, is_first = self._view, not self.has_sample
        assert isinstance(stream, Stream)
        wants_more = False
        if batch is not None:
            with self._trying("the data"):
                stream.add(Batch.of(batch))
                wants_more = stream.wants_more
        if is_first and self.has_sample:
            with self._trying("the model"):
                self._survey()
        if is_first or not wants_more:
            self._describe()
        return wants_more

    def take_validation(self, batch: Any) -> bool:
        """Likewise, until the first validation ends."""
        if self._has_checked_leakage:
            return False
        if is_first := self._validation is None:
            self._validation = ()
        with self._trying("the validation data"):
            self._validation_prints.add(Batch.of(batch).x)
            if is_first:
                self._validation = arrays.copied(Batch.of(batch).x)
                self._compare_with_validation()
        return 0 < len(self._validation_prints) < VALIDATION_ROWS

    def check_leakage_and_metrics(self) -> None:
        """These do not harm the training, so they need not delay its start."""
        self._has_checked_leakage, view, data = True, self._view, self._data
        with self._trying("leakage"):
            validation = self._validation_prints or validation_prints(data)
            if isinstance(view, Stream):
                view.is_in_first_epoch = False
            elif validation and not view.prints and isinstance(view, Arrays):
                view.take_prints()
            is_split = data.rows < data.total
            about = data.rows or None, view.batch_size, is_split
            self._update(overlap=view.prints.overlap(validation, *about))
            if not self._is_cached:
                self._update(repeats=view.prints.repeats(not view.is_complete))
        if self._cache.has_sound_metrics or self.setup.has_own_step:
            return
        if self.setup.outputs and (survey := self._cache.survey):
            with self._trying("the metrics"):
                self._check_metrics(survey)

    def _check_metrics(self, survey: ModelSurvey) -> None:
        targets = [each.y for each in self._view.batches]
        copy = ModelCopy.sharing_variables(self._model)
        with copy.calling():
            model_private.build_metrics(copy.model, targets[0], survey.outputs)
        y = keras.tree.map_structure(lambda *x: np.concatenate(x), *targets)
        for pair in zip(self.heads, self.setup.outputs, strict=True):
            if found := outputs.unfit_metric(copy.model, *pair, y):
                self._update(unfit_metric=found)
        self._cache.has_sound_metrics = not self.setup.unfit_metric

    def measure(self, training: Training, variables: list[Any]) -> None:
        """Take the measurements that the run so far calls for."""
        if self._is_cached and training.broken_at is not None:
            # A row may have been changed in place.
            self._read_arrays()
        if self._view.rows > self._described_rows:
            has_grown = self._view.rows >= 4 * self._described_rows
            if has_grown or training.is_over or training.broken_at is not None:
                self._describe()
        training = training.with_setup(self.setup)
        has_had_an_epoch = training.is_at_epoch_end and training.step > training.began
        if has_had_an_epoch and self.has_sample and not self._has_checked_leakage:
            self.check_leakage_and_metrics()
        if self.setup.is_stopped != (is_stopped := bool(self._model.stop_training)):
            self._update(is_stopped=is_stopped)
        if self.has_sample and self._cache.survey and training.broken_at is None:
            with self._trying("unused layers"):
                self._find_unused(training, variables)
            with self._trying("inference mode"):
                self._compare_modes(training)
            with self._trying("the model against a linear one"):
                self._probe(training)

    def finish(self, is_sound: bool) -> None:
        """Cache the scan if it found no problem."""
        self._cache.sound = None
        if self._probes:
            self._probes.close()
        if is_sound and not self.fault and isinstance(self._view, Arrays):
            view = self._view
            self._cache.sound = view.identity, self.setup, self.heads, view.prints

    def _load_cached(self, view: Arrays) -> bool:
        self._open_cache()
        if not (self._cache.sound and self._cache.sound[0] == view.identity):
            return False
        _, self.setup, self.heads, view.prints = self._cache.sound
        self._is_cached, self._described_rows = True, view.rows
        now = fit_settings(self._model, self._data.arguments)
        self._update(**now, modes=None, shift=None, overlap=None, signal=None)
        self._has_sought_unused = self.setup.unused is not None
        self._compare_with_validation()
        self._prepare_probes()
        return True

    def _open_cache(self) -> None:
        model, self._cache = self._model, model_cache(self._model, _Cache)
        # `compile` makes a new tracker of the loss.
        compiled = model.metrics[:1], [(id(v), v.trainable) for v in model.variables]
        if self._cache.compiled != compiled:
            vars(self._cache).update(vars(_Cache(compiled)))

    def _read_arrays(self) -> None:
        self._is_cached = False
        with self._trying("the data"):
            assert isinstance(self._view, Arrays)
            self._view.read_all()
        with self._trying("the model"):
            self._survey()
        self._describe()

    @contextlib.contextmanager
    def _trying(self, subject: str) -> Iterator[None]:
        """On an error, note that `subject` is unchecked. Warn too, if it is a fault."""
        with self._failsafe(f"check {subject}"):
            try:
                with np.errstate(all="ignore"):
                    yield
            except Exception as error:
                unchecked = {*self.setup.unchecked, subject}
                self._update(unchecked=tuple(sorted(unchecked)))
                if not isinstance(error, NotApplicable):
                    self.fault = self.fault or error
                    raise

    def _calling_the_users_code(self) -> Context:
        """A custom step may give the model or the loss other data than `fit` gets."""
        return may_not_apply() if self.setup.has_own_step else contextlib.nullcontext()

    def _update(self, **facts: Any) -> None:
        self.setup = dataclasses.replace(self.setup, **facts)

    def _survey(self) -> None:
        """Measure what the model computes, while it has its first weights."""
        model, view = self._model, self._view
        first = view.batches[0]
        if self._is_split and keras.backend.backend() == "torch":
            raise NotApplicable("PyTorch cannot reduce a sharded output in a pass.")
        if not has_own_step(model):
            build_layers(model, tuple(first))
        if not model.built:
            raise NotApplicable("only its `train_step` can call the model.")
        self._open_cache()
        self._update(**fit_settings(model, self._data.arguments))
        cache = self._cache
        survey = cache.survey or ModelSurvey(model)
        with self._calling_the_users_code():
            self._passes = passes = [*map(survey, view.batches)]
        cache.survey = survey
        self._update(entries=inputs.entries_of(view, survey, passes))
        if not arrays.are_dense(first[1:]):
            with self._trying("the targets"):
                raise NotApplicable("they are ragged or sparse.")
            return
        copy = ModelCopy.sharing_variables(model)
        with self._calling_the_users_code(), copy.calling():
            model_private.build_loss(copy.model, first.y, survey.outputs)
        self._loss_count = len(model_private.resolved_losses(copy.model))
        if type(model).compute_loss is keras.Model.compute_loss:
            cache.ranges = cache.ranges or ranges_of(survey, first, passes[0])
            self.heads = outputs.heads_of(copy.model, first.y, survey, cache.ranges)
        self._prepare_probes()

    def _prepare_probes(self) -> None:
        has_targets = self._view.batches[0].y is not None
        if self._will_train and has_targets and not self._probes:
            self._probes = ProbeSchedule(self._model, self._cache.probes)

    def _probe(self, training: Training) -> None:
        if self._probes and (survey := self._cache.survey):
            given = training, self._view, self.heads, survey.outputs
            if (signal := self._probes.measure_if_due(*given)) is not self.setup.signal:
                self._update(signal=signal)

    def _loss(self, training: bool) -> ForwardPass:
        if training not in (losses := self._cache.losses):
            losses[training] = ForwardPass(
                self._model, functools.partial(loss_of, training=training)
            )
        return losses[training]

    def _describe(self) -> None:
        view = self._view
        self._described_rows = view.rows
        with self._trying("the data"):
            survey = self._cache.survey if self._passes and not self._is_split else None
            self._update(inputs=inputs.inputs_of(view, survey))
            self._compare_with_validation()
            if not view.is_complete:
                self._update(repeats=view.prints.repeats(are_batches=True))
        with self._trying("the targets"):
            self._describe_heads()

    def _compare_with_validation(self) -> None:
        if self._validation is not None and self.has_sample:
            self._update(shift=inputs.shift_between(self._view, self._validation))

    def _describe_heads(self) -> None:
        if not (each := [*map(self._describe_head, self.heads)]):
            return
        (first, _), head, view = each[0], self.heads[0], self._view
        parts = view.labelled.y, view.held_out.y, view.sequence
        y, held_out, sequence = (None if y is None else head.pick(y) for y in parts)
        self._update(
            outputs=[output for output, _ in each],
            order=outputs.order_of(first, y, held_out, sequence, view.batch_size),
            # With targets in range, only an added loss can make it negative.
            is_cross_entropy=len(each) == 1
            and first.loss in baseline.CROSS_ENTROPIES
            and (not view.is_complete or each[0][1] is None),
        )
        spans = [
            h.weight * np.array(span)
            for h, (_, span) in zip(self.heads, each, strict=True)
            if span
        ]
        if len(spans) == self._loss_count:
            lowest, constant = np.sum(spans, 0).tolist()
            # Targets that are all alike leave nothing to measure progress by.
            if 1e-9 * abs(constant) < constant - lowest < math.inf:
                self._update(lowest_loss=lowest, baseline_loss=constant)

    def _describe_head(self, head: Head) -> tuple[Output, LossRange | None]:
        view, seen = self._view, self._passes[0]
        rows = outputs.rows_of(head, view, self._passes)
        output, span = outputs.describe(head, view, rows, seen), None
        is_representative = view.is_complete or (
            rows.y.size >= _REPRESENTATIVE_ROWS
            and outputs.is_shuffled(rows.y, view.batch_size)
        )
        if output.task == "one_hot" and len(rows.y) < view.rows:
            # Fewer rows than classes cannot show how the classes are spread.
            is_representative &= rows.y.size >= output.units**2
        if is_representative and not self.setup.has_own_step:
            if outputs.has_formula(head, output, rows):
                span = outputs.by_formula(head, output, rows)
            else:
                with self._trying("the baseline loss"):
                    span, output = outputs.by_search(head, output, rows, seen)
        elif output.loss in baseline.CROSS_ENTROPIES and baseline.is_plain(head.loss):
            span = baseline.of_equal_classes(output.loss, output.units, head.loss)
        return output, span

    def _find_unused(self, training: Training, variables: list[Any]) -> None:
        """Once, try whether variables that have had no gradient matter to the loss."""
        if self._has_sought_unused or training.count < LONG_WINDOW:
            return
        self._has_sought_unused = True
        has_none = np.all([w.gradient == 0 for w in training.windows], 0)
        has_none |= ~training.late.has_gradient
        names = training.optimizer.names
        if suspects := {names[i]: variables[i] for i in np.flatnonzero(has_none)}:
            with self._calling_the_users_code():
                found = unused(self._loss(False), self._view.batches[0], suspects)
            self._update(unused=found)

    def _compare_modes(self, training: Training) -> None:
        """Measure the loss as `fit` and as `predict` see it, where they may differ."""
        setup, done = self.setup, training.count
        is_late = done >= max(_SETTLED_STATISTICS, 2 * self._compared_at)
        is_due = training.is_over or (is_late and training.is_at_epoch_end)
        has_reason = setup.has_statistics or setup.order.is_sorted
        if not (is_due and has_reason and self.heads) or done == self._compared_at:
            return
        self._compared_at = done
        if training.validates_well:
            self._update(modes=None)
            return

        def mean_loss(mode: bool) -> float:
            with self._calling_the_users_code():
                return float(np.mean([*map(self._loss(mode), self._view.batches)]))

        inference, whole = mean_loss(False), training.baseline or training.first_loss
        # Where inference does as well as `fit`, training mode has no more to tell.
        is_worse = not inference - training.recent_loss < FAR_SHARE / 2 * whole
        momenta = [each.momentum for each in layers_with_statistics(self._model)]
        trained = mean_loss(True) if is_worse else inference
        self._update(modes=Modes(trained, inference, max(momenta, default=None)))


def fit_settings(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those fields of a `Setup`."""
    inner, callbacks = inner_optimizers(model.optimizer), callbacks_of(arguments)
    has_own_loss = type(model).compute_loss is not keras.Model.compute_loss
    layers = keras_private.all_layers(model)
    return {
        "has_penalty": any(v.regularizer for v in model.trainable_variables)
        or any(x.activity_regularizer for x in layers),
        "has_own_step": has_own_step(model) or has_own_loss,
        "survives_nan": any(getattr(each, "guard", False) for each in inner),
        "best_by": next((str(x.monitor) for x in callbacks if _keeps_best(x)), ""),
        "has_statistics": bool(layers_with_statistics(model)),
        "is_partly_frozen": any(
            not x.trainable and keras_private.own_weights(x) for x in layers
        ),
        "has_strong_noise": any(
            getattr(x, "rate", 1) > 1 / 2 for x in noise_layers(model)
        ),
        "saturates": sum(activation_of(x) in ("sigmoid", "tanh") for x in layers) > 1,
        "rate_setter": _rate_setter(inner, callbacks),
    }


def _keeps_best(callback: Any) -> bool:
    names = "restore_best_weights", "save_best_only"
    is_set = any(getattr(callback, name, False) for name in names)
    return is_set and hasattr(callback, "monitor")


def _rate_setter(optimizers: list[Any], callbacks: list[Any]) -> str:
    schedule = keras.optimizers.schedules.LearningRateSchedule
    sources = [keras_private.learning_rate_source(x) for x in optimizers if x]
    found = [x for x in sources if isinstance(x, schedule)] + rate_setters(callbacks)
    return " or ".join(dict.fromkeys(f"`{type(x).__name__}`" for x in found))
