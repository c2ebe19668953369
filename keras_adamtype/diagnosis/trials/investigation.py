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

# The kinds of finding that only `investigate` reports, each with its title and place.
KINDS = {
    "wrong_loss": ("The loss asks for something else", "loss"),
    "penalty_too_strong": ("A penalty holds the model back", "loss"),
    "frozen_layers": ("Frozen layers hold the model back", "layer"),
    "too_much_noise": ("Dropout or augmentation is too strong", "layer"),
    "sees_the_future": ("A layer attends to future positions", "layer"),
    "rows_mixed": ("A layer mixes the rows of a batch", "layer"),
    "target_in_inputs": ("An input gives the target away", "data"),
}
# A change counts if it gains this much skill, and removes this share of the error.
_LEAST_GAIN = 0.1
_LEAST_SHARE = 0.25
# These changes speed up healthy runs too, so they must gain twice as much.
_HELP_HEALTHY_RUNS = "rate", "frozen_layers", "unscaled_inputs"
# Two trials of the unchanged program, and three at other learning rates.
_TRIALS_WITHOUT_SWAP = 5
_SHORTEST_TRIAL = 8  # updates
# Enough for all trials, however soon `EarlyStopping` ends the run.
_LEAST_STOPPED_BUDGET = 100
# Trials are scored on this share of the batches, up to about this many samples.
_HELD_OUT_SHARE = 0.25
_HELD_OUT_ROWS = 1024
# The factor between the learning rates that are tried.
_RATE_FACTOR = 10
# The learning rate of trials whose optimizer has "auto".
_DEFAULT_RATE = 1e-3
# A healthy first update changes the kernels by about this share of their size.
_USUAL_STEP = 0.01


@dataclass(frozen=True)
class TrialResult:
    """One row of `Investigation.trials`: what was changed, and how the trial did."""

    change: str
    learning_rate: float
    updates: int
    skill: float  # 0 for a constant prediction, and 1 for a perfect one
    result: str


class TrialTable(list[TrialResult]):
    """A list of trials that prints as a table."""

    def _table(self, table_format: str) -> str:
        return tabulate(map(vars, self), "keys", table_format, floatfmt=".3g")

    def __repr__(self) -> str:
        return self._table("simple")

    def _repr_html_(self) -> str:
        return self._table("html")


class Investigation(Preflight):
    """The findings of `investigate` as a list, including those of `preflight`.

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
        table = self.trials._repr_html_() if self.trials else ""
        return super()._repr_html_() + table

    def _summary(self) -> str:
        updates = sum(trial.updates for trial in self.trials)
        tried = f"{len(self.trials)} trials, of {updates:,} updates in all"
        if text := self._count_problems():
            text += f", after {tried}." if self.trials else " before any trial."
        elif not self.trials:
            text = "Nothing was tried."
        elif max(trial.skill for trial in self.trials) < _LEAST_GAIN:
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
        **fit_arguments: The other arguments of the real `fit`. `epochs` tells how long
            the run is, and `verbose=0` hides the progress bar. Callbacks are not
            called.
    """
    if not (isinstance(model, keras.Model) and model.compiled):
        raise ValueError(f"`investigate` takes a compiled model. Received: {model=}")
    budget = checked_budget(budget)
    with standing_in(model, {"x": x, "y": y, "epochs": 1, **fit_arguments}) as stand_in:
        if [*fit_hook.optimizers_of(model).values()] != [model.optimizer]:
            unchecked = ["any trial, which needs the one optimizer that `compile` got"]
            findings, _ = examine(stand_in)
            return Investigation(list(findings), TrialTable(), unchecked)
        return _Investigator(stand_in, budget, loss).investigate()


class _Investigator:
    """Runs the trials of one `investigate` call, and draws the conclusion.

    The trials of the unchanged program set what a change has to beat: `_unchanged` is
    the result at the user's learning rate, and `_unchanged_faster` that at `_speedup`
    times the rate. The better one is `_expected`, the estimate of where the whole run
    ends. `_noise` is how much the skill varies by chance.
    """

    def __init__(self, stand_in: StandIn, budget: int | None, loss: str | None) -> None:
        self._stand_in = stand_in
        self._given_budget = budget
        self._run = run = Experiment(stand_in.model, stand_in.data, loss)
        self._budget = budget or run.length
        self._table = TrialTable()
        self._unchecked: list[str] = []
        self._is_auto = any(map(auto_rate_of, run.optimizers))

    def investigate(self) -> Investigation:
        """Run the checks of `preflight`, then the trials, and merge their findings."""
        preflight, inspector = examine(self._stand_in)
        self._unchecked = [*preflight.unchecked]
        new: list[Finding] = []
        # With a certain fault of the set-up, a trial would only measure its effects.
        if not any(x.kind in order.SETUP and not x.is_hint for x in preflight):
            try:
                with self._stand_in.copy.reporting_refusals():
                    new = [_finding(*fault) for fault in self._find_faults(inspector)]
            except CannotCopy as error:
                self._unchecked.append(f"any trial, as {error}")
        kinds = {finding.kind for finding in new}
        kept = [finding for finding in preflight if finding.kind not in kinds]
        findings = sorted([*new, *kept], key=lambda finding: finding.is_hint)
        return Investigation(findings, self._table, self._unchecked)

    def _find_faults(self, inspector: Inspector) -> list[tuple[str, Evidence]]:
        """Return the kind and the evidence of each fault that an experiment shows."""
        run = self._run
        self._shape = self._real_learning_rate()
        if not self._given_budget:
            with self._noting_failure("where `EarlyStopping` ends the run"):
                self._shorten_to_early_stop()
        batches = run.read(self._budget + _HELD_OUT_ROWS // (run.data.size or 32))
        # A stream may come sorted.
        np.random.default_rng(0).shuffle(batches)
        size = arrays.length(Batch.of(batches[0]).x)
        held_out_count = math.ceil(
            min(_HELD_OUT_SHARE * len(batches), _HELD_OUT_ROWS / size)
        )
        self._batches = batches[held_out_count:] or batches
        self._held_out = [*map(Batch.of, batches[:held_out_count])]
        found: list[tuple[str, Evidence]] = []
        if run.model.built:
            with self._noting_failure("what the output depends on"):
                found += shortcuts.find(run.model, self._held_out)
        with run.showing_progress(self._budget):
            return found + self._faults_from_trials(inspector)

    def _shorten_to_early_stop(self) -> None:
        """Shorten the run and the budget to where `EarlyStopping` would end the run.

        Under `EarlyStopping`, `epochs` is only a ceiling, and often far off.
        """
        run = self._run
        if length := early_stopping.updates_until_stopped(run, self._shape):
            self._shape = self._shape.cut_to(length)
            run.length = length
            self._budget = max(length, _LEAST_STOPPED_BUDGET)

    @contextlib.contextmanager
    def _noting_failure(self, subject: str) -> Iterator[None]:
        """List `subject` as unchecked if the block raises, and carry on.

        The user's code may refuse a part or an input that we made.
        """
        try:
            yield
        except NotApplicable:
            self._unchecked.append(subject)
        except Exception as error:
            FAULT_LOG.debug("Could not check %s", subject, exc_info=True)
            self._unchecked.append(f"{subject} ({type(error).__name__})")

    def _candidate_swaps(self, inspector: Inspector) -> list[Swap]:
        """Return the changes that apply to this program and can be scored."""
        run, setup, model = self._run, inspector.setup, self._run.model
        found = [
            *swaps.constant_rate(self._shape, setup, run.length),
            *swaps.unfrozen_layers(model),
        ]
        if not self._scorer:
            # Each of these would lower the user's loss, which is all there is to go by.
            self._unchecked.append("the loss, the penalties, the dropout, the inputs")
            return found
        with self._noting_failure("the loss"):
            found += swaps.standard_loss(inspector.heads, setup, self._held_out)
        found += swaps.no_penalties(run, self._shape.peak)
        found += swaps.no_dropout(model)
        return [*found, *swaps.standardized_inputs(model, setup, self._held_out)]

    def _faults_from_trials(self, inspector: Inspector) -> list[tuple[str, Evidence]]:
        """Run all trials. Return the one fault whose cure helps most, if any does."""
        run = self._run
        self._scorer = Scorer(inspector.heads, inspector.setup.outputs)
        candidates = self._candidate_swaps(inspector)
        # One more, to try the most promising swap at a higher rate too.
        count = _TRIALS_WITHOUT_SWAP + len(candidates) + bool(candidates)
        self._trial_length = min((self._budget - 1) // count, run.length)
        if run.length < _SHORTEST_TRIAL:
            self._unchecked.append(f"any trial, as the run has {run.length} updates")
            return []
        if self._trial_length < _SHORTEST_TRIAL:
            least = max(count * _SHORTEST_TRIAL + 1, LEAST_BUDGET)
            self._unchecked.append(f"any trial, which needs a `budget` of {least}")
            return []
        # A short trial at so many times the rate gets about as far as the whole run.
        self._speedup = min(run.length / self._trial_length, _RATE_FACTOR)
        by_rate: dict[float, Result] = {}
        if run.model.trainable_variables:
            with self._trials() as trials:
                by_rate = self._try_rates(trials)
        else:
            self._unchanged = self._unchanged_faster = self._expected = Result(
                0.0, "cannot learn"
            )
            self._noise = 0.0
        if fault := self._best_swap(candidates):
            return [fault]
        if by_rate:
            factor = max(by_rate, key=lambda k: by_rate[k].skill)
            if self._clearly_helps(by_rate[factor], "rate"):
                return [self._rate_evidence(factor, by_rate[factor])]
        return []

    def _best_swap(self, candidates: list[Swap]) -> tuple[str, Evidence] | None:
        """Try each swap. Return the kind and evidence of the one that helps most."""
        cures = []
        for i, swap in enumerate(candidates):
            with self._noting_failure(swap.change):
                result, description = self._try_swap(swap, len(candidates) - i - 1)
                if self._clearly_helps(result, swap.kind):
                    cures.append((swap, result, description))
        if not cures:
            return None
        # Standardized inputs are blamed only if no other change helps.
        swap, _, description = min(
            cures, key=lambda cure: (cure[0].kind == "unscaled_inputs", -cure[1].skill)
        )
        message = f"{description} {swap.detail}".strip()
        return swap.kind, Evidence(message, swap.advice, layers=swap.layers)

    def _real_learning_rate(self) -> Shape:
        """Return the rate over the real run, with any `LearningRateScheduler`."""
        run = self._run
        if self._is_auto:
            self._unchecked.append('the rate, which is "auto"')
        if self._is_auto or not run.optimizers:
            return Shape.of(lambda _: _DEFAULT_RATE, run.length)
        shape = max(
            (shape_of(x, run.length) for x in run.optimizers), key=lambda x: x.peak
        )
        for callback in fit_hook.callbacks_of(run.data.arguments):
            if isinstance(callback, keras.callbacks.LearningRateScheduler):
                shape = _shape_under_scheduler(callback, shape.peak, run)
        return shape

    @contextlib.contextmanager
    def _trials(self, swap: Swap | None = None) -> Iterator[Trials]:
        """Yield trials on a new copy of the model, with `swap` applied if given."""
        batches = _ConvertedBatches(self._batches, swap) if swap else self._batches
        with self._run.trials(batches, swap.apply if swap else None) as trials:
            self._score = self._scorer.for_model(trials.model)
            yield trials

    def _try_rates(self, trials: Trials) -> dict[float, Result]:
        """Train the unchanged program at its own learning rate and at others.

        Return the results that may blame the rate, by their factor on it.
        """
        first_step = trials.step_per_rate() * self._shape.peak
        # The factor on the rate that would give the first update a usual size.
        usual_factor = _USUAL_STEP / (first_step or math.nan)
        self._measure_unchanged(trials)
        if self._is_auto:
            return {}
        slower = self._run_trial(trials, 1 / _RATE_FACTOR)
        is_upward = self._unchanged_faster.skill > slower.skill
        if max(self._expected, slower).skill < _LEAST_GAIN:
            # The results are all noise, so go by the size of the first step.
            is_upward = usual_factor > 1
        factor = self._speedup * _RATE_FACTOR if is_upward else 1 / _RATE_FACTOR**2
        has_learnt_little = self._expected.skill < 2 * _LEAST_GAIN
        if has_learnt_little and is_upward and usual_factor > factor:
            factor = usual_factor
        results = {1 / _RATE_FACTOR: slower, factor: self._run_trial(trials, factor)}
        if self._scorer or self._unchanged.skill < -1:
            return results
        # An adversarial loss is not meant to fall, so the steps' size must agree.
        if usual_factor > _RATE_FACTOR:
            return {k: result for k, result in results.items() if k > 1}
        if usual_factor < 1 / _RATE_FACTOR:
            return {k: result for k, result in results.items() if k <= 1}
        return {}

    def _measure_unchanged(self, trials: Trials) -> None:
        """Run the three trials that set what a change has to beat."""
        first = self._run_trial(trials)
        second = self._run_trial(trials, shift=self._trial_length // 2)
        samples = sum(arrays.length(batch.x) for batch in self._held_out)
        sampling_error = samples**-0.5 if self._scorer else 0.0
        self._noise = abs(max(first.skill, 0) - max(second.skill, 0)) + sampling_error
        self._unchanged = max(first, second)
        self._unchanged_faster = self._run_trial(trials, self._speedup)
        self._expected = max(self._unchanged, self._unchanged_faster)

    def _try_swap(self, swap: Swap, swaps_left: int) -> tuple[Result, str]:
        """Train with a swap. Return its best result, and a description of it.

        A swap that is promising but not convincing gets a second trial at a higher
        rate, if the budget still covers the `swaps_left`.
        """
        with self._trials(swap) as trials:
            result = faster = self._run_trial(trials, swap=swap)
            has_room = (
                self._run.spent + (swaps_left + 1) * self._trial_length <= self._budget
            )
            is_promising = result.skill > self._unchanged.skill + self._noise
            if has_room and is_promising and not self._clearly_helps(result, swap.kind):
                faster = self._run_trial(trials, self._speedup, swap)
        description = self._describe(swap.change, result)
        if faster > result:
            description += (
                f" At {self._speedup:.2g} times the rate, they {faster.words} with the "
                f"change, and {self._unchanged_faster.words} without."
            )
        return max(result, faster), description

    def _run_trial(
        self,
        trials: Trials,
        factor: float = 1,
        swap: Swap | None = None,
        shift: int = 0,
    ) -> Result:
        """Run and score one trial, and add it to the table.

        Args:
            trials: Runs it, on a model that already has any swap applied.
            factor: Multiplies the real run's learning rate.
            swap: The change under trial, if any.
            shift: Start this many updates further into the data.
        """
        trials.shape = swap.shape if swap and swap.shape else self._shape
        rate = factor * self._shape.peak
        spent_before = self._run.spent
        losses = []
        for loss in trials.losses(rate, self._trial_length, shift):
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
        if factor != 1:
            changes.append(f"{factor:.3g} times the rate")
        change = ", ".join(changes) or "none"
        spent = self._run.spent - spent_before
        self._table.append(TrialResult(change, rate, spent, *result))
        return result

    def _clearly_helps(self, result: Result, kind: str) -> bool:
        """Whether a result is clearly ahead of where the whole run would end.

        Args:
            result: The score of a trial with a change.
            kind: The kind of the swap, or "rate" for another learning rate.
        """
        reached = max(self._expected.skill, 0)
        gain = _LEAST_GAIN * (2 if kind in _HELP_HEALTHY_RUNS else 1)
        least = max(gain, _LEAST_SHARE * (1 - reached))
        if kind == "rate":
            # No other part is left, and a healthy run's skill does not multiply.
            least = min(least, max(_LEAST_GAIN, 1.5 * reached))
        return result.skill - reached > max(least, 2 * self._noise)

    def _describe(self, change: str, result: Result) -> str:
        """Return two sentences that compare a change with the unchanged program."""
        return (
            f"With {change}, {self._trial_length:,} updates {result.words}. "
            f"As it is, they {self._unchanged.words}."
        )

    def _rate_evidence(self, factor: float, result: Result) -> tuple[str, Evidence]:
        """Return the kind and evidence for a rate that is better at `factor` times."""
        peak = self._shape.peak
        # The whole run has more time than a trial, and so needs a lower rate.
        rate = rounded(peak * factor / (self._speedup**0.5 if factor > 1 else 1))
        is_scheduled = self._shape.rates.min() < peak
        name = "a schedule that peaks at " if is_scheduled else "learning_rate="
        return "rate_too_low" if factor > 1 else "rate_too_high", Evidence(
            self._describe(f"a rate of {peak * factor:.2g}", result),
            f"Start again with {name}{rate:g} (now {peak:.3g}).",
            figures={"learning_rate": peak, "suggested_learning_rate": rate},
        )


def _shape_under_scheduler(
    scheduler: keras.callbacks.LearningRateScheduler, rate: float, run: Experiment
) -> Shape:
    """Return the learning rate that a scheduler gives the run, starting from `rate`."""
    # The schedule is the user's code, and may keep count of its calls.
    schedule = Copier().copy(scheduler.schedule)
    first = run.data.arguments.get("initial_epoch", 0)
    by_epoch = []
    # As `Experiment` does, take a run with no epoch left to have one.
    for epoch in range(first, max(run.data.arguments["epochs"], first + 1)):
        try:
            rate = float(schedule(epoch, rate))
        except TypeError:  # As in Keras, it may take only the epoch.
            rate = float(schedule(epoch))
        by_epoch.append(rate)
    by_update = np.repeat(by_epoch, math.ceil(run.length / len(by_epoch)))
    return Shape.of(by_update.__getitem__, run.length)


class _ConvertedBatches(Sequence[Any]):
    """Batches whose inputs a swap converts as they are read.

    Converting all at once would take room: floats are four times the size of bytes.
    """

    def __init__(self, batches: list[Any], swap: Swap) -> None:
        self._batches, self._convert = batches, swap.convert

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        data = self._batches[index]
        if isinstance(data, tuple | list) and isinstance(data[0], np.ndarray):
            return self._convert(data[0]), *data[1:]
        return data


def _finding(kind: str, evidence: Evidence) -> Finding:
    """Return the finding for some evidence, with the title and place of its kind."""
    known = built_in().get(kind)
    title, place = (known.title, known.place) if known else KINDS[kind]
    return Finding(
        kind,
        0,
        evidence.layers,
        evidence.message,
        evidence.advice,
        evidence.figures,
        title,
        place=place,
    )
