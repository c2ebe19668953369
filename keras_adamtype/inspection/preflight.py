"""`preflight`: the checks of the set-up, without any training."""

import html
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import keras

from keras_adamtype.checks.engine import Engine
from keras_adamtype.inspection import sample, sources
from keras_adamtype.inspection.forward import keeping_randomness
from keras_adamtype.inspection.inspector import Inspector
from keras_adamtype.records.finding import Finding


class Preflight(Sequence[Finding]):
    """The findings, problems before hints. It is empty if there are none."""

    def __init__(self, findings: list[Finding], checked: list[str]) -> None:
        self._findings, self._checked = findings, checked

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> list[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | list[Finding]:
        return self._findings[index]

    def __len__(self) -> int:
        return len(self._findings)

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *map(str, self)])

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><b>{html.escape(f.heading)}</b> {as_html(f.message)} "
            f"{as_html(f.advice)}</li>"
            for f in self
        )
        return f"<p>{self._summary()}</p><ul>{items}</ul>"

    def _summary(self) -> str:
        if count := sum(not each.is_hint for each in self):
            return f"{count} problem{'s' * (count > 1)} before training."
        if not self._checked:
            return "Nothing could be checked before training."
        return f"No problem found before training. Checked: {', '.join(self._checked)}."


def as_html(text: str) -> str:
    parts = html.escape(text).split("`")
    return "".join(f"<code>{x}</code>" if i % 2 else x for i, x in enumerate(parts))


def preflight(
    model: Any, x: Any = None, y: Any = None, **fit_arguments: Any
) -> Preflight:
    """Say what is wrong with a model, its loss and its data, before any training.

    ```python
    print(preflight(model, x, y, validation_split=0.1))
    ```

    It leaves the model, its optimizer and the random state as they were. A model that
    is not yet built is built. A dataset that reshuffles itself does so once more.

    Args:
        model: A compiled model.
        x: As for `fit`, but not a generator, which cannot be read twice.
        y: As for `fit`.
        **fit_arguments: Any of `fit`'s others, such as `validation_split`.
    """
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(f"`preflight` takes a compiled model. Received: {model=}")
    arguments = {"x": x, "y": y, **fit_arguments}
    inspect.signature(keras.Model.fit).bind(model, **arguments)
    validation = arguments.get("validation_data")
    if isinstance(x, Iterator) or isinstance(validation, Iterator):
        raise ValueError(
            "`preflight` would use up a generator's batches. Pass arrays or a dataset, "
            "or add `ConvergenceMonitor()` to `fit`: it checks the batches as "
            "they pass."
        )
    check_the_data(arguments)
    findings, inspector = examine(model, arguments)
    is_unexplained = all(each.is_hint for each in findings)
    if inspector.fault and not inspector.setup.has_own_step and is_unexplained:
        raise ValueError(
            f"The model could not be checked on this data: {inspector.fault}"
        ) from inspector.fault
    return findings


def examine(model: Any, arguments: dict[str, Any]) -> tuple[Preflight, Inspector]:
    inspector, validation = (
        Inspector(model, arguments),
        arguments.get("validation_data"),
    )
    if not inspector.take_arrays():
        _read(inspector, arguments["x"], arguments.get("class_weight"))
    if inspector.wants_validation and not isinstance(
        validation, tuple | list | Iterator
    ):
        with keeping_randomness():
            inspector.take_validation([*itertools.islice(_batches(validation), 1)])
    setup = inspector.setup
    return Preflight(Engine().examine([], setup=setup), setup.checked), inspector


def check_the_data(arguments: dict[str, Any]) -> None:
    x, y = arguments["x"], arguments["y"]
    if sample.are_arrays(x):
        given = sample.leaves([x, y, arguments.get("sample_weight")])
        lengths = {a.shape[0] for a in given} if sample.are_arrays(given) else set()
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                "`x`, `y` and `sample_weight` must be arrays with the same number of "
                f"rows, at least one. Received lengths: {sorted(lengths)}"
            )
    elif isinstance(x, list | tuple | dict | str | None) or y is not None:
        raise ValueError(
            "`x` must be arrays, or a dataset that holds its own targets. Received: "
            f"x of type {type(x).__name__}, y of type {type(y).__name__}"
        )


def _read(inspector: Inspector, dataset: Any, class_weight: Any) -> None:
    batches = itertools.islice(_batches(dataset), sources.PASSING_BATCHES)
    while True:
        # Building the model draws random numbers, as it would in `fit`.
        with keeping_randomness():
            each = [*map(sample.as_batch, itertools.islice(batches, 1))]
        each = [sample.with_class_weight(batch, class_weight) for batch in each]
        if not (each or inspector.has_sample):
            raise ValueError("`x` has no batches.")
        if not inspector.take([*map(tuple, each)]):
            return


def _batches(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, keras.utils.PyDataset):
        count = dataset.num_batches
        yield from map(
            dataset.__getitem__, range(count) if count else itertools.count()
        )
    else:
        yield from dataset
