"""`Inspector`: gathers the facts of one `fit`'s set-up."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.backend.kept import kept
from keras_adamtype.facts.journal import LONG_WINDOW
from keras_adamtype.facts.output import Output
from keras_adamtype.facts.setup import Modes, Setup
from keras_adamtype.facts.training import FAR_SHARE, Training
from keras_adamtype.failsafe import Failsafe, NotApplicable, may_not_apply
from keras_adamtype.inspection import baseline, heads, inputs, metrics, order, sources
from keras_adamtype.inspection.baseline import LossRange
from keras_adamtype.inspection.fingerprints import Fingerprints
from keras_adamtype.inspection.heads import Head
from keras_adamtype.inspection.ranges import Range, ranges_of
from keras_adamtype.inspection.settings import settings_of
from keras_adamtype.inspection.signal.search import Memory, Search
from keras_adamtype.inspection.survey import Pass, Survey
from keras_adamtype.inspection.unused import unused
from keras_adamtype.model import arrays
from keras_adamtype.model.arrays import Batch
from keras_adamtype.model.batches import Batches
from keras_adamtype.model.look import Look, build_layers, loss_of
from keras_adamtype.model.state import layers_with_statistics

_REPRESENTATIVE_ROWS = 500  # of a stream
_SETTLED_STATISTICS = 1000  # updates
_SORTED = 0.5


@dataclasses.dataclass
class _Known:
    """What a further `fit` of the model need not find out again."""

    compiled: Any = None  # the loss and the variables to which the rest belongs
    survey: Survey | None = None
    ranges: list[Range] | None = None
    losses: dict[bool, Look] = dataclasses.field(default_factory=dict)  # by `training`
    # Arrays in which a whole `fit` found nothing wrong, and their facts.
    sound: tuple[Any, Setup, list[Head], Fingerprints] | None = None
    probes: Memory = dataclasses.field(default_factory=Memory)
    has_sound_metrics: bool = False


class Inspector:
    """Attributes:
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
        self._view: sources.View = sources.Stream(self._has_fixed_batch)
        self._known = _Known()
        self._passes: list[Pass] = []
        self._heads: list[Head] = []
        self._validation: Any = None
        self._validation_prints = Fingerprints()
        self._search: Search | None = None
        self._described_rows = self._compared_at = 0
        self._has_sought_unused = self._is_recalled = self._has_taken_stock = False
        self.fault: Exception | None = None
        self.setup = Setup(**settings_of(model, data.arguments))

    @property
    def has_sample(self) -> bool:
        return bool(self._view.batches)

    @property
    def wants_validation(self) -> bool:
        is_given = self._data.arguments.get("validation_data") is not None
        return is_given and self._validation is None and self.has_sample

    def take_arrays(self) -> bool:
        """Inspect a sample, and return True, if the data can be read out of turn."""
        with self._trying("the validation data"):
            self._validation = sources.validation_inputs(self._data)
        if not self._data.arrays:
            return False
        strategy = keras_private.strategy(self._model.optimizer)
        replicas = strategy.num_replicas_in_sync if strategy else 1
        with self._trying("the data"):
            self._view = sources.Arrays(self._data, self._has_fixed_batch, replicas)
            if self._recall(self._view):
                return True
        self._read_arrays()
        return True

    def take(self, batch: Any) -> bool:
        """Inspect a batch on its way to the model. Return whether more are wanted.

        None ends the stream.
        """
        stream, is_first = self._view, not self.has_sample
        assert isinstance(stream, sources.Stream)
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
        if self._has_taken_stock:
            return False
        if is_first := self._validation is None:
            self._validation = ()
        with self._trying("the validation data"):
            self._validation_prints.add(Batch.of(batch).x)
            if is_first:
                self._validation = arrays.copied(Batch.of(batch).x)
                self._compare_with_validation()
        return 0 < len(self._validation_prints) < sources.VALIDATION_ROWS

    def take_stock(self) -> None:
        """Look for what does not harm the training, and so need not delay its start."""
        self._has_taken_stock, view, data = True, self._view, self._data
        with self._trying("leakage"):
            validation = self._validation_prints or sources.validation_prints(data)
            if isinstance(view, sources.Stream):
                view.is_in_first_epoch = False
            elif validation and not view.prints and isinstance(view, sources.Arrays):
                view.take_prints()
            is_split = data.rows < data.total
            about = data.rows or None, view.batch_size, is_split
            self._update(overlap=view.prints.overlap(validation, *about))
            if not self._is_recalled:
                self._update(repeats=view.prints.repeats(not view.is_complete))
        if self._known.has_sound_metrics or self.setup.has_own_step:
            return
        if self.setup.outputs and (survey := self._known.survey):
            with self._trying("the metrics"):
                self._check_metrics(survey)

    def _check_metrics(self, survey: Survey) -> None:
        targets = [each.y for each in self._view.batches]
        keras_private.build_metrics(self._model, targets[0], survey.outputs)
        y = keras.tree.map_structure(lambda *x: np.concatenate(x), *targets)
        for pair in zip(self._heads, self.setup.outputs, strict=True):
            if found := metrics.blind_metric(self._model, *pair, y):
                self._update(blind_metric=found)
        self._known.has_sound_metrics = not self.setup.blind_metric

    def follow(self, training: Training, variables: list[Any]) -> None:
        """Find out what the run so far has made worth knowing."""
        if self._is_recalled and training.broken_at is not None:
            # A row may have been changed in place.
            self._read_arrays()
        if self._view.rows > self._described_rows:
            has_grown = self._view.rows >= 4 * self._described_rows
            if has_grown or training.is_over or training.broken_at is not None:
                self._describe()
        training = training.with_setup(self.setup)
        has_had_an_epoch = training.is_at_epoch_end and training.step > training.began
        if has_had_an_epoch and self.has_sample and not self._has_taken_stock:
            self.take_stock()
        if self.setup.is_stopped != (is_stopped := bool(self._model.stop_training)):
            self._update(is_stopped=is_stopped)
        if self.has_sample and self._known.survey and training.broken_at is None:
            with self._trying("unused layers"):
                self._find_unused(training, variables)
            with self._trying("inference mode"):
                self._compare_modes(training)
            with self._trying("the model against a linear one"):
                self._probe(training)

    def finish(self, is_sound: bool) -> None:
        """Spare the next `fit` on the same arrays a pass over them, if they are."""
        self._known.sound = None
        if self._search:
            self._search.close()
        if is_sound and not self.fault and isinstance(self._view, sources.Arrays):
            view = self._view
            self._known.sound = view.identity, self.setup, self._heads, view.prints

    def _recall(self, view: sources.Arrays) -> bool:
        self._take_up_what_is_known()
        if not (self._known.sound and self._known.sound[0] == view.identity):
            return False
        _, self.setup, self._heads, view.prints = self._known.sound
        self._is_recalled, self._described_rows = True, view.rows
        now = settings_of(self._model, self._data.arguments)
        self._update(**now, modes=None, shift=None, overlap=None, signal=None)
        self._has_sought_unused = self.setup.unused is not None
        self._compare_with_validation()
        self._prepare_probes()
        return True

    def _take_up_what_is_known(self) -> None:
        model, self._known = self._model, kept(self._model, _Known)
        # `compile` makes a new tracker of the loss.
        compiled = model.metrics[:1], [(id(v), v.trainable) for v in model.variables]
        if self._known.compiled != compiled:
            vars(self._known).update(vars(_Known(compiled)))

    def _read_arrays(self) -> None:
        self._is_recalled = False
        with self._trying("the data"):
            assert isinstance(self._view, sources.Arrays)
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

    def _calling_the_users_code(self) -> contextlib.AbstractContextManager[None]:
        """A custom step may give the model or the loss other data than `fit` gets."""
        return may_not_apply() if self.setup.has_own_step else contextlib.nullcontext()

    def _update(self, **facts: Any) -> None:
        self.setup = dataclasses.replace(self.setup, **facts)

    def _survey(self) -> None:
        """Learn what the model computes, while it has its first weights."""
        model, view = self._model, self._view
        first = view.batches[0]
        if not has_own_step(model):
            build_layers(model, first)
        if not model.built:
            raise NotApplicable("only its `train_step` can call the model.")
        self._take_up_what_is_known()
        self._update(**settings_of(model, self._data.arguments))
        known = self._known
        survey = known.survey or Survey(model)
        with self._calling_the_users_code():
            self._passes = passes = [*map(survey, view.batches)]
        known.survey = survey
        self._update(entries=inputs.entries_of(view, survey, passes))
        with self._calling_the_users_code():
            keras_private.build_loss(model, first.y, survey.outputs)
        if type(model).compute_loss is keras.Model.compute_loss:
            known.ranges = known.ranges or ranges_of(survey, first, passes[0])
            self._heads = heads.heads_of(model, first.y, survey, known.ranges)
        self._prepare_probes()

    def _prepare_probes(self) -> None:
        has_targets = self._view.batches[0].y is not None
        if self._will_train and has_targets and not self._search:
            self._search = Search(self._model, self._known.probes)

    def _probe(self, training: Training) -> None:
        if self._search and (survey := self._known.survey):
            given = training, self._view, self._heads, survey.outputs
            if (signal := self._search.follow(*given)) is not self.setup.signal:
                self._update(signal=signal)

    def _loss(self, training: bool) -> Look:
        if training not in (losses := self._known.losses):
            losses[training] = Look(
                self._model, functools.partial(loss_of, training=training)
            )
        return losses[training]

    def _describe(self) -> None:
        view = self._view
        self._described_rows = view.rows
        with self._trying("the data"):
            survey = self._known.survey if self._passes else None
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
        if not (each := [*map(self._describe_head, self._heads)]):
            return
        (first, _), head, view = each[0], self._heads[0], self._view
        parts = view.labelled.y, view.held_out.y, view.sequence
        y, held_out, sequence = (None if y is None else head.pick(y) for y in parts)
        self._update(
            outputs=[output for output, _ in each],
            order=order.order_of(first, y, held_out, sequence, view.batch_size),
            # With targets in range, only an added loss can make it negative.
            is_cross_entropy=len(each) == 1
            and first.loss in baseline.CROSS_ENTROPIES
            and (not view.is_complete or each[0][1] is None),
        )
        spans = [
            h.weight * np.array(span)
            for h, (_, span) in zip(self._heads, each, strict=True)
            if span
        ]
        if len(spans) == len(keras_private.resolved_losses(self._model)):
            lowest, constant = np.sum(spans, 0).tolist()
            # Targets that are all alike leave nothing to measure progress by.
            if 1e-9 * abs(constant) < constant - lowest < math.inf:
                self._update(lowest_loss=lowest, baseline_loss=constant)

    def _describe_head(self, head: Head) -> tuple[Output, LossRange | None]:
        view, seen = self._view, self._passes[0]
        rows = heads.rows_of(head, view, self._passes)
        output, span = heads.describe(head, view, rows, seen), None
        is_representative = view.is_complete or (
            rows.y.size >= _REPRESENTATIVE_ROWS
            and order.is_shuffled(rows.y, view.batch_size)
        )
        if output.task == "one_hot" and len(rows.y) < view.rows:
            # Fewer rows than classes cannot show how the classes are spread.
            is_representative &= rows.y.size >= output.units**2
        if is_representative and not self.setup.has_own_step:
            if heads.has_formula(head, output, rows):
                span = heads.by_formula(head, output, rows)
            else:
                with self._trying("the baseline loss"):
                    span, output = heads.by_search(head, output, rows, seen)
        elif output.loss in baseline.CROSS_ENTROPIES and baseline.is_plain(head.loss):
            span = baseline.of_equal_classes(output.loss, output.units, head.loss)
        return output, span

    def _find_unused(self, training: Training, variables: list[Any]) -> None:
        """Once, try whether variables that have had no gradient matter to the loss."""
        if self._has_sought_unused or training.step - training.start < LONG_WINDOW:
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
        setup, done = self.setup, training.step - training.start
        is_late = done >= max(_SETTLED_STATISTICS, 2 * self._compared_at)
        is_due = training.is_over or (is_late and training.is_at_epoch_end)
        has_reason = setup.has_statistics or setup.order.sortedness > _SORTED
        if not (is_due and has_reason and self._heads) or done == self._compared_at:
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
