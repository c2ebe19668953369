"""`find_learning_rate`: which rate to train at, from a short experiment."""

import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import optimizers_of
from keras_adamtype.inspection.forward import keeping_randomness
from keras_adamtype.inspection.preflight import Preflight, check_the_data, examine
from keras_adamtype.inspection.sample import Batch, are_arrays
from keras_adamtype.trials import batches, search
from keras_adamtype.trials.result import RateSearch
from keras_adamtype.trials.running import Runner
from keras_adamtype.trials.scratch import Scratch

# The updates of a run, or of an epoch, whose length is not told.
_ASSUMED_LENGTH = 1000


def find_learning_rate(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    budget: int | None = None,
    **fit_arguments: Any,
) -> RateSearch:
    """Try rates in short runs, and return the one for the real run.

    ```python
    found = find_learning_rate(model, x, y, epochs=10)
    model.optimizer.learning_rate = found.learning_rate
    ```

    It leaves the model, its optimizer and the random state as they were. A model that
    is not yet built is built. A dataset that reshuffles itself does so once more.

    Args:
        model: A compiled model.
        x: As for `fit`, but not a generator, whose batches would be lost.
        y: As for `fit`.
        budget: The most updates to spend: by default 600, or a fifth of the real run.
        **fit_arguments: The real run's others. `epochs` tells how long it is, and
            `verbose=0` hides the progress bar. Callbacks are not called.
    """
    arguments = {"x": x, "y": y, **fit_arguments}
    _check(model, arguments)
    if budget is not None:
        budget = ensure.integer("budget", budget, search.LEAST_BUDGET)
    with keeping_randomness():
        source = batches.source_of(arguments)
        first = batches.drawn(source.batches, 1)
    with keras_private.strategy_scope(model.optimizer):
        keras_private.build_for(model, first[0].x)
        if not model.trainable_variables:
            raise ValueError("The model has no trainable weights, so no rate matters.")
        scratch = Scratch(model.optimizer, model.trainable_variables)
    length = _run_length(arguments, source.per_epoch, scratch)
    plan = search.Plan(budget or search.usual_budget(length), length)
    shape = scratch.follow(length)
    bar = keras.utils.Progbar(
        plan.budget, verbose=_verbosity(arguments), unit_name="update"
    )
    with keeping_randomness():
        wanted = plan.distinct_updates * scratch.batches_per_update
        kept = batches.drawn(itertools.chain(first, source.batches), wanted)
        runner = Runner(
            model,
            scratch,
            kept,
            shape,
            lambda: bar.update(runner.spent, finalize=False),
        )
        # Rates that are far too high are tried on purpose.
        with (
            runner.borrowing(),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            outcome = search.search(
                runner, plan, max(shape.decay, scratch.decays_by_itself)
            )
    bar.target = runner.spent
    bar.update(runner.spent, finalize=True)

    rate: float | None = outcome.rate
    findings = None
    if outcome.is_doubtful:
        findings, baseline = _inspected(model, arguments, kept)
        rate = rate if outcome.learns(baseline) else None
    scale = rate / shape.peak if rate and shape.peak else None
    is_scheduled = bool(shape.rates.min() < shape.peak)
    found = RateSearch(
        rate, scale, outcome.trials, runner.spent, length, is_scheduled, findings
    )
    if bar.verbose:
        print(found)
    return found


def _check(model: Any, arguments: dict[str, Any]) -> None:
    if not (isinstance(model, keras.Model) and model.compiled and model.optimizer):
        raise ValueError(
            "`find_learning_rate` takes a model that is compiled with an optimizer. "
            f"Received: {model=}"
        )
    if others := [
        k for k, x in optimizers_of(model).items() if x is not model.optimizer
    ]:
        raise ValueError(
            "`find_learning_rate` tunes the one optimizer that `compile` got, but "
            f"this model has more, as a GAN does: {', '.join(others)}."
        )
    inspect.signature(keras.Model.fit).bind(model, **arguments)
    if isinstance(arguments["x"], Iterator):
        raise ValueError(
            "`find_learning_rate` would use up a generator's batches. Pass arrays, a "
            "`keras.utils.PyDataset` or another dataset."
        )
    check_the_data(arguments)
    for name in ("epochs", "batch_size", "steps_per_epoch"):
        if arguments.get(name) is not None:
            ensure.integer(name, arguments[name])
    ensure.number("validation_split", arguments.get("validation_split") or 0, 1)


def _run_length(
    arguments: dict[str, Any], per_epoch: int | None, scratch: Scratch
) -> int:
    period = scratch.batches_per_update
    if epochs := arguments.get("epochs"):
        left = max(epochs - arguments.get("initial_epoch", 0), 1)
        return math.ceil(left * (per_epoch or _ASSUMED_LENGTH * period) / period)
    stated = scratch.scheduled_batches() or max(
        per_epoch or 0, _ASSUMED_LENGTH * period
    )
    return math.ceil(stated / period)


def _verbosity(arguments: dict[str, Any]) -> int:
    given = arguments.get("verbose", "auto")
    return 1 if given == "auto" else int(given)


def _inspected(
    model: Any, arguments: dict[str, Any], kept: list[Batch]
) -> tuple[Preflight, float | None]:
    """Return `preflight`'s findings, and the loss of a constant prediction."""
    if not are_arrays(arguments["x"]):
        arguments = {"x": map(tuple, kept), "y": None}
    findings, inspector = examine(model, arguments)
    return findings, inspector.setup.baseline_loss
