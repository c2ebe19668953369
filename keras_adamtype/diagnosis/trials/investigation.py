"""`investigate`: finds why a run fails by changing one thing, and training again."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype.backend import fit_hook
from keras_adamtype.diagnosis.backend.copying import CannotCopy, Copier
from keras_adamtype.diagnosis.checks import order
from keras_adamtype.diagnosis.checks.advice import rounded
from keras_adamtype.diagnosis.checks.engine import Evidence, built_in
from keras_adamtype.diagnosis.measure.inspector import Inspector
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.stand_in import StandIn, standing_in
from keras_adamtype.diagnosis.trials import early_stopping, shortcuts, swaps
from keras_adamtype.diagnosis.trials.preflight import Preflight, examine
from keras_adamtype.diagnosis.trials.runner import (
    LEAST_BUDGET,
    Experiment,
    Trials,
    checked_budget,
)
from keras_adamtype.diagnosis.trials.scoring import BLOWN_UP, Result, Scorer
from keras_adamtype.diagnosis.trials.swaps import Swap
from keras_adamtype.failsafe import FAULT_LOG, NotApplicable
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.optimizers.schedules import Shape, shape_of
from keras_adamtype.records.point import Finding, not_checked

# The kinds that the monitor does not have: their titles and places.
KINDS = {
    "wrong_loss": ("The loss asks for something else", "loss"),
    "penalty_too_strong": ("A penalty holds the model back", "loss"),
    "frozen_layers": ("Frozen layers hold the model back", "layer"),
    "too_much_noise": ("Dropout or augmentation is too strong", "layer"),
    "sees_the_future": ("A layer sees later places", "layer"),
    "rows_mixed": ("A layer mixes the rows of a batch", "layer"),
    "target_in_inputs": ("An input gives the target away", "data"),
}
# A change counts if it gains this much skill, and removes this share of the error.
_LEAST_GAIN, _LEAST_SHARE = 0.1, 0.25
_HELP_HEALTHY_RUNS = "rate", "frozen_layers", "unscaled_inputs"
# Two as it is, and three at other rates.
_OWN_TRIALS, _SHORTEST_TRIAL = 5, 8
# Enough for all trials, however soon `EarlyStopping` ends the run.
_LEAST_STOPPED_BUDGET = 100
_HELD_OUT_SHARE, _HELD_OUT_ROWS = 0.25, 1024
_TENFOLD, _DEFAULT_RATE = 10, 1e-3
_USUAL_STEP = 0.01  # of the kernels' size


@dataclass(frozen=True)
class TrialResult:
    change: str
    learning_rate: float
    updates: int
    skill: float  # 0 for a constant prediction, and 1 for a perfect one
    result: str


class TrialTable(list[TrialResult]):
    def _table(self, form: str) -> str:
        return tabulate(map(vars, self), "keys", form, floatfmt=".3g")

    def __repr__(self) -> str:
        return self._table("simple")

    def _repr_html_(self) -> str:
        return self._table("html")


class Investigation(Preflight):
    """The findings, with those of `preflight`.

    Attributes:
        trials: A table of all that was tried, in order.
    """

    def __init__(
        self, findings: list[Finding], trials: TrialTable, unchecked: list[str]
    ) -> None:
        super().__init__(findings, [], unchecked)
        self.trials = trials

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [super().__repr__(), repr(self.trials)]))

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.trials._repr_html_() * bool(self.trials)

    def _summary(self) -> str:
        updates = sum(each.updates for each in self.trials)
        tried = f"{len(self.trials)} trials, of {updates:,} updates in all"
        if count := sum(not each.is_hint for each in self):
            text = f"{count} problem{'s' * (count > 1)}"
            text += f", after {tried}." if self.trials else " before any trial."
        elif not self.trials:
            text = "Nothing was tried."
        elif max(each.skill for each in self.trials) < _LEAST_GAIN:
            text = (
                f"The model hardly learnt in {tried}. Look at what the monitor says of "
                "the whole run, or raise `budget`."
            )
        else:
            text = f"No change helped clearly in {tried}."
        return text + not_checked(self.unchecked)


def investigate(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    budget: int | None = None,
    loss: str | None = None,
    **fit_arguments: Any,
) -> Investigation:
    """Find why a run fails: replace one part at a time, and train briefly.

    ```python
    model = build_model()  # newly built and compiled, as for the run that failed
    print(investigate(model, x, y, epochs=10, validation_split=0.1))
    ```

    It works on a copy, so the model, its optimizer and the random state stay as they
    are. Only a `tf.data` shuffle moves on to its next order.

    Args:
        model: A compiled model.
        x: As for `fit`, but not a generator, whose batches would be lost.
        y: As for `fit`.
        budget: The most updates to spend: by default, as many as the real run. Under
            `EarlyStopping`, a first run finds out how many that is.
        loss: Which of a custom `train_step`'s logs is the loss, as for the monitor.
        **fit_arguments: The real run's others. `epochs` tells how long it is, and
            `verbose=0` hides the progress bar. Callbacks are not called.
    """
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(f"`investigate` takes a compiled model. Received: {model=}")
    budget = checked_budget(budget)
    with standing_in(model, {"x": x, "y": y, "epochs": 1, **fit_arguments}) as stand_in:
        if [*fit_hook.optimizers_of(model).values()] != [model.optimizer]:
            unchecked = ["any trial, which needs the one optimizer that `compile` got"]
            return Investigation([*examine(stand_in)[0]], TrialTable(), unchecked)
        return _Investigator(stand_in, budget, loss).investigate()


class _Investigator:
    def __init__(self, stand_in: StandIn, budget: int | None, loss: str | None) -> None:
        self._stand_in, self._given_budget = stand_in, budget
        self._run = run = Experiment(stand_in.model, stand_in.data, loss)
        self._budget, self._table = budget or run.length, TrialTable()
        self._unchecked: list[str] = []
        self._is_auto = any(map(auto_rate_of, run.optimizers))

    def investigate(self) -> Investigation:
        found, inspector = examine(self._stand_in)
        self._unchecked = [*found.unchecked]
        new: list[Finding] = []
        # With a certain fault of the set-up, a trial would only measure its effects.
        if not any(x.kind in order.SETUP and not x.is_hint for x in found):
            try:
                with self._stand_in.copy.reporting_refusals():
                    new = [_finding(*each) for each in self._experiment(inspector)]
            except CannotCopy as error:
                self._unchecked.append(f"any trial, as {error}")
        kinds = {finding.kind for finding in new}
        kept = [finding for finding in found if finding.kind not in kinds]
        findings = sorted([*new, *kept], key=lambda finding: finding.is_hint)
        return Investigation(findings, self._table, self._unchecked)

    def _experiment(self, inspector: Inspector) -> list[tuple[str, Evidence]]:
        """Return the kind and the evidence of each fault that an experiment shows."""
        run = self._run
        self._shape = self._real_shape()
        if not self._given_budget:
            with self._trying("where `EarlyStopping` ends the run"):
                self._stop_where_the_run_would()
        batches = run.read(self._budget + _HELD_OUT_ROWS // (run.data.size or 32))
        # A stream may come sorted.
        np.random.default_rng(0).shuffle(batches)
        size = arrays.length(Batch.of(batches[0]).x)
        held = math.ceil(min(_HELD_OUT_SHARE * len(batches), _HELD_OUT_ROWS / size))
        self._batches = batches[held:] or batches
        self._held_out = [*map(Batch.of, batches[:held])]
        found: list[tuple[str, Evidence]] = []
        if run.model.built:
            with self._trying("what the output depends on"):
                found += shortcuts.find(run.model, self._held_out)
        with run.showing_progress(self._budget):
            return found + self._by_trials(inspector)

    def _stop_where_the_run_would(self) -> None:
        """Under `EarlyStopping`, `epochs` is only a ceiling, and often far off."""
        run = self._run
        if length := early_stopping.updates_until_stopped(run, self._shape):
            self._shape = self._shape.cut_to(length)
            run.length, self._budget = length, max(length, _LEAST_STOPPED_BUDGET)

    @contextlib.contextmanager
    def _trying(self, subject: str) -> Iterator[None]:
        """The user's code may refuse a part or an input of our making."""
        try:
            yield
        except NotApplicable:
            self._unchecked.append(subject)
        except Exception as error:
            FAULT_LOG.debug("Could not check %s", subject, exc_info=True)
            self._unchecked.append(f"{subject} ({type(error).__name__})")

    def _swaps(self, inspector: Inspector) -> list[Swap]:
        run, setup, model = self._run, inspector.setup, self._run.model
        found = [
            *swaps.of_the_schedule(self._shape, setup, run.length),
            *swaps.of_the_frozen_layers(model),
        ]
        if not self._scorer:
            # Each of these would lower the user's loss, which is all there is to go by.
            self._unchecked.append("the loss, the penalties, the dropout, the inputs")
            return found
        with self._trying("the loss"):
            found += swaps.of_the_loss(inspector.heads, setup, self._held_out)
        found += swaps.of_the_penalties(run, self._shape.peak)
        found += swaps.of_the_dropout(model)
        return [*found, *swaps.of_the_inputs(model, setup, self._held_out)]

    def _by_trials(self, inspector: Inspector) -> list[tuple[str, Evidence]]:
        run = self._run
        self._scorer = Scorer(inspector.heads, inspector.setup.outputs)
        candidates = self._swaps(inspector)
        # One more, to try the most promising swap at a higher rate too.
        count = _OWN_TRIALS + len(candidates) + bool(candidates)
        self._length = min((self._budget - 1) // count, run.length)
        if run.length < _SHORTEST_TRIAL:
            self._unchecked.append(f"any trial, as the run has {run.length} updates")
            return []
        if self._length < _SHORTEST_TRIAL:
            least = max(count * _SHORTEST_TRIAL + 1, LEAST_BUDGET)
            self._unchecked.append(f"any trial, which needs a `budget` of {least}")
            return []
        # A short trial at so many times the rate gets about as far as the whole run.
        self._speed = min(run.length / self._length, _TENFOLD)
        by_rate: dict[float, Result] = {}
        if run.model.trainable_variables:
            with self._trials() as trials:
                by_rate = self._by_rate(trials)
        else:
            self._plain = self._faster = self._whole = Result(0.0, "cannot learn")
            self._noise = 0.0
        cures = []
        for i, swap in enumerate(candidates):
            with self._trying(swap.change):
                cures.append((*self._with(swap, len(candidates) - i - 1), swap))
        cures = [each for each in cures if self._gains(each[0], each[2].kind)]
        cures.sort(key=lambda x: (x[2].kind == "unscaled_inputs", -x[0].skill))
        for _, told, swap in cures[:1]:
            message = f"{told} {swap.detail}".strip()
            return [(swap.kind, Evidence(message, swap.advice, layers=swap.layers))]
        factor = max(by_rate, key=lambda k: by_rate[k].skill, default=1)
        is_the_rate = by_rate and self._gains(by_rate[factor], "rate")
        return [self._of_the_rate(factor, by_rate[factor])] if is_the_rate else []

    def _real_shape(self) -> Shape:
        run, kind = self._run, keras.callbacks.LearningRateScheduler
        if self._is_auto or not run.optimizers:
            self._unchecked += ['the rate, which is "auto"'] * self._is_auto
            return Shape.of(lambda _: _DEFAULT_RATE, run.length)
        shape = max(
            (shape_of(x, run.length) for x in run.optimizers), key=lambda x: x.peak
        )
        given = run.data.arguments
        for scheduler in (
            x for x in fit_hook.callbacks_of(given) if isinstance(x, kind)
        ):
            # The schedule is the user's code, and may keep count of its calls.
            schedule = Copier().copy(scheduler.schedule)
            rates, first = [shape.peak], given.get("initial_epoch", 0)
            # As `Experiment` does, take a run with no epoch left to have one.
            for epoch in range(first, max(given["epochs"], first + 1)):
                try:
                    rates.append(float(schedule(epoch, rates[-1])))
                except TypeError:  # As in Keras, it may take only the epoch.
                    rates.append(float(schedule(epoch)))
            each = np.repeat(rates[1:], math.ceil(run.length / len(rates[1:])))
            shape = Shape.of(each.__getitem__, run.length)
        return shape

    @contextlib.contextmanager
    def _trials(self, swap: Swap | None = None) -> Iterator[Trials]:
        batches = _ConvertedBatches(self._batches, swap) if swap else self._batches
        with self._run.trials(batches, swap.apply if swap else None) as trials:
            self._score = self._scorer.for_model(trials.model)
            yield trials

    def _by_rate(self, trials: Trials) -> dict[float, Result]:
        """Train as it is, and at other rates. Return their results, by the factor."""
        usual = _USUAL_STEP / (trials.step_per_rate() * self._shape.peak or math.nan)
        first, second = (self._trial(trials, shift=k) for k in (0, self._length // 2))
        rows = sum(arrays.length(each.x) for each in self._held_out)
        spread = abs(max(first.skill, 0) - max(second.skill, 0))
        self._noise = spread + rows**-0.5 * bool(self._scorer)
        self._plain = max(first, second)
        self._faster = self._trial(trials, self._speed)
        self._whole = max(self._plain, self._faster)
        if self._is_auto:
            return {}
        found = {1 / _TENFOLD: self._trial(trials, 1 / _TENFOLD)}
        is_upward = self._faster.skill > found[1 / _TENFOLD].skill
        if max(self._whole, *found.values()).skill < _LEAST_GAIN:
            # The results are all noise, so go by the size of the first step.
            is_upward = usual > 1
        factor = self._speed * _TENFOLD if is_upward else 1 / _TENFOLD**2
        if self._whole.skill < 2 * _LEAST_GAIN and is_upward and usual > factor:
            factor = usual
        found[factor] = self._trial(trials, factor)
        if self._scorer or self._plain.skill < -1:
            return found
        # An adversarial loss is not meant to fall, so the steps' size must agree.
        if usual > _TENFOLD:
            return {k: x for k, x in found.items() if k > 1}
        return {k: x for k, x in found.items() if k <= 1 and usual < 1 / _TENFOLD}

    def _with(self, swap: Swap, swaps_left: int) -> tuple[Result, str]:
        """Return its best result, and that in words."""
        with self._trials(swap) as trials:
            result = faster = self._trial(trials, swap=swap)
            has_room = self._run.spent + (swaps_left + 1) * self._length <= self._budget
            is_promising = result.skill > self._plain.skill + self._noise
            if has_room and is_promising and not self._gains(result, swap.kind):
                faster = self._trial(trials, self._speed, swap)
        told = self._told(swap.change, result)
        if faster > result:
            told += (
                f" At {self._speed:.2g} times the rate, they {faster.words} with the "
                f"change, and {self._faster.words} without."
            )
        return max(result, faster), told

    def _trial(
        self,
        trials: Trials,
        factor: float = 1,
        swap: Swap | None = None,
        shift: int = 0,
    ) -> Result:
        trials.shape = swap.shape if swap and swap.shape else self._shape
        rate, before = factor * self._shape.peak, self._run.spent
        losses = []
        for loss in trials.losses(rate, self._length, shift):
            losses.append(loss)
            if math.isinf(loss):
                break
        if math.isinf(losses[-1]):
            result = BLOWN_UP
        elif self._scorer:
            convert = swap.convert if swap else lambda x: x
            result = self._score(self._held_out, convert)
        else:
            last = float(np.mean(losses[-len(losses) // 4 :]))
            skill = (losses[0] - last) / (abs(losses[0]) or 1)
            result = Result(skill, f"took the loss from {losses[0]:.3g} to {last:.3g}")
        changes = [swap.change] if swap else []
        changes += [f"{factor:.3g} times the rate"] * (factor != 1)
        change, spent = ", ".join(changes) or "none", self._run.spent - before
        self._table.append(TrialResult(change, rate, spent, *result))
        return result

    def _gains(self, result: Result, kind: str) -> bool:
        """Whether it is clearly ahead of where the whole run can be expected to end."""
        reached = max(self._whole.skill, 0)
        gain = _LEAST_GAIN * (2 if kind in _HELP_HEALTHY_RUNS else 1)
        least = max(gain, _LEAST_SHARE * (1 - reached))
        if kind == "rate":
            # No other part is left, and a healthy run's skill does not multiply.
            least = min(least, max(_LEAST_GAIN, 1.5 * reached))
        return result.skill - reached > max(least, 2 * self._noise)

    def _told(self, change: str, result: Result) -> str:
        return (
            f"With {change}, {self._length:,} updates {result.words}. As it is, they "
            f"{self._plain.words}."
        )

    def _of_the_rate(self, factor: float, result: Result) -> tuple[str, Evidence]:
        peak = self._shape.peak
        # The whole run has more time than a trial, and so does with less.
        rate = rounded(peak * factor / (self._speed**0.5 if factor > 1 else 1))
        is_scheduled = self._shape.rates.min() < peak
        name = "a schedule that peaks at " if is_scheduled else "learning_rate="
        return "rate_too_low" if factor > 1 else "rate_too_high", Evidence(
            self._told(f"a rate of {peak * factor:.2g}", result),
            f"Start again with {name}{rate:g} (now {peak:.3g}).",
            figures={"learning_rate": peak, "suggested_learning_rate": rate},
        )


class _ConvertedBatches(Sequence[Any]):
    """Converts each batch as it is used: floats take four times the room of bytes."""

    def __init__(self, batches: list[Any], swap: Swap) -> None:
        self._batches, self._convert = batches, swap.convert

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        data = self._batches[index]
        if isinstance(data, tuple | list) and isinstance(data[0], np.ndarray):
            return self._convert(data[0]), *data[1:]
        return data


def _finding(kind: str, seen: Evidence) -> Finding:
    known = built_in().get(kind)
    title, place = (known.title, known.place) if known else KINDS[kind]
    given = seen.layers, seen.message, seen.advice, seen.figures
    return Finding(kind, 0, *given, title, place=place)
