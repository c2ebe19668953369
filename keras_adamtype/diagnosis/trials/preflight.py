"""`preflight`: the checks of the set-up, without any training."""

from typing import Any

import keras

from keras_adamtype.diagnosis.checks.engine import Engine
from keras_adamtype.diagnosis.measure.data import PASSING_BATCHES
from keras_adamtype.diagnosis.measure.inspector import Inspector
from keras_adamtype.diagnosis.model.stand_in import StandIn, standing_in
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.records.markup import as_html, findings_as_html
from keras_adamtype.records.point import Finding, not_checked

_MOST_BYTES, _VALIDATION_BATCHES = 2**27, 16


class Preflight(list[Finding]):
    """The findings, problems before hints. It is empty if there are none."""

    def __init__(
        self, findings: list[Finding], checked: list[str], unchecked: list[str]
    ) -> None:
        super().__init__(findings)
        self._checked, self.unchecked = checked, unchecked

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *map(str, self)])

    def _repr_html_(self) -> str:
        return f"<p>{as_html(self._summary())}</p>{findings_as_html(self)}"

    def _summary(self) -> str:
        text = f"No problem found before training. Checked: {', '.join(self._checked)}."
        if count := sum(not each.is_hint for each in self):
            text = f"{count} problem{'s' * (count > 1)} before training."
        elif not self._checked:
            return "Nothing could be checked before training."
        return text + not_checked(self.unchecked)


def preflight(
    model: Any, x: Any = None, y: Any = None, **fit_arguments: Any
) -> Preflight:
    """Say what is wrong with a model, its loss and its data, before any training.

    ```python
    print(preflight(model, x, y, validation_split=0.1))
    ```

    It works on a copy, so the model, its optimizer and the random state stay as they
    are. Only a `tf.data` shuffle moves on to its next order.

    Args:
        model: A compiled model.
        x: As for `fit`, but not a generator, which cannot be read twice.
        y: As for `fit`.
        **fit_arguments: Any of `fit`'s others, such as `validation_split`.
    """
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(f"`preflight` takes a compiled model. Received: {model=}")
    with standing_in(model, {"x": x, "y": y, **fit_arguments}) as stand_in:
        findings, inspector = examine(stand_in)
    is_unexplained = all(each.is_hint for each in findings)
    if inspector.fault and is_unexplained:
        raise ValueError(
            f"The model could not be checked on this data: {inspector.fault}"
        ) from inspector.fault
    return findings


def examine(
    stand_in: StandIn, already_read: list[Any] | None = None
) -> tuple[Preflight, Inspector]:
    """Run the checks of the set-up. Return their findings, and what was measured."""
    model, data = stand_in.model, stand_in.data
    inspector = Inspector(model, data, Failsafe("`preflight`", is_quiet=True))
    if not inspector.take_arrays():
        batches = already_read or data.read(PASSING_BATCHES, _MOST_BYTES)
        all(map(inspector.take, [*batches, None]))
    if inspector.wants_validation and (validation := data.validation):
        batches = validation.read(_VALIDATION_BATCHES, _MOST_BYTES)
        all(map(inspector.take_validation, batches))
    if inspector.has_sample:
        inspector.check_leakage_and_metrics()
    setup, engine = inspector.setup, Engine()
    findings = engine.examine([], setup=setup)
    unchecked = [*stand_in.unchecked, *setup.unchecked, *engine.unchecked]
    return Preflight(findings, setup.checked, unchecked), inspector
