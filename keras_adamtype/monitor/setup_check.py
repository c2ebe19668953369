"""`SetupCheck`: inspects a `fit`'s model and data, as soon as there is a sample."""

import contextlib
from collections.abc import Callable
from typing import Any

from keras_adamtype.backend.train_function import peeking_at_tests
from keras_adamtype.facts.setup import Setup
from keras_adamtype.facts.training import Training
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.inspection.inspector import Inspector
from keras_adamtype.model.batches import Batches
from keras_adamtype.monitor.attachment import Attachment, Watched
from keras_adamtype.records.finding import Finding

_ACTIVITY = "inspect the model"


class SetupCheck:
    """A custom loop has no model, and never calls `start`."""

    def __init__(self, model: Any, attachment: Attachment, failsafe: Failsafe) -> None:
        self._model, self._attachment, self._failsafe = model, attachment, failsafe
        self._inspector: Inspector | None = None
        self._validating = attachment.undo.enter_context(contextlib.ExitStack())

    def start(self, arguments: dict[str, Any], when_known: Callable[[], None]) -> None:
        """Call `when_known` before the first update."""

        def hear(batch: Any) -> bool:
            wants_more = False
            with self._failsafe(_ACTIVITY):
                is_first = not inspector.has_sample
                wants_more = inspector.take(batch)
                if is_first:
                    when_known()
            return wants_more

        with self._failsafe(_ACTIVITY):
            self._inspector = inspector = Inspector(
                self._model, Batches(arguments), self._failsafe, True
            )
            if inspector.take_arrays():
                when_known()
            else:
                self._attachment.peek(hear)

    def before_validation(self) -> None:
        """Sample a validation dataset from the first batches that pass."""
        if self._inspector and self._inspector.wants_validation:
            with self._failsafe(_ACTIVITY):
                peeking = peeking_at_tests(self._model, self._inspector.take_validation)
                self._validating.enter_context(peeking)

    def after_validation(self) -> None:
        """A callback may go on to evaluate other data."""
        self._validating.close()

    def facts(self, watched: Watched, training: Training | None) -> Setup:
        if not (self._inspector and watched.gets_loss):
            return Setup()
        with self._failsafe(_ACTIVITY):
            if training:
                self._inspector.follow(training, watched.watch.variables)
        return self._inspector.setup

    def finish(self, findings: list[Finding]) -> None:
        if self._inspector:
            # Those of the set-up are from before the first update.
            self._inspector.finish(is_sound=all(each.step for each in findings))
