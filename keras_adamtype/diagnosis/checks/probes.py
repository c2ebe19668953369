"""Reads the probes: how the model stands, and where along it the signal ends."""

from dataclasses import dataclass

import numpy as np

from keras_adamtype.diagnosis.checks import stalls
from keras_adamtype.diagnosis.facts.probes import REAL, LayerScore, ProbeScores, Score
from keras_adamtype.diagnosis.facts.training import Training

KEPT = 0.35  # of the best score so far
CLEAR = 0.1  # the least skill whose loss can be told from noise
NARROW = 4  # units, all of which may die at any rate
FADED, GROWN = 1e-3, 30.0  # times the size of the first features
_NO_GAIN = 0.995  # of the baseline
_NEXT_TO_NOTHING = 0.02  # of the targets' variance


def of(training: Training) -> ProbeScores | None:
    signal = training.setup.signal
    return signal if signal and signal.step <= training.step else None


def has_learnt_nothing(training: Training) -> bool:
    """A few vast targets can hide that from the loss, which is read without them."""
    if training.is_near_baseline:
        return True
    if not (signal := of(training)) or training.setup.has_own_loss:
        return False
    return not signal.model.skill and signal.model.explained < _NEXT_TO_NOTHING


def head_of(signal: ProbeScores) -> int:
    """Return the position of the last layer that only combines features, or the end."""
    stages = signal.stages
    last = [
        i for i, each in enumerate(stages) if each.role in ("weighted", "recurrent")
    ]
    is_plain = last and stages[last[-1]].role == "weighted"
    return last[-1] if is_plain else len(stages)


def last_features(signal: ProbeScores) -> LayerScore | None:
    at = head_of(signal)
    return signal.stages[at - 1] if at and not signal.output else None


def _is_clear(score: Score | None) -> bool:
    """A weaker signal is lost in the noise of any small layer."""
    return bool(score and score.skill > CLEAR and score.explained > CLEAR / 2)


def _compresses(signal: ProbeScores) -> bool:
    return signal.is_copy and signal.model.skill > CLEAR


def finds_nothing(training: Training) -> bool:
    """Trained layers do not count: they may have learnt the rows by heart."""
    if not (signal := of(training)):
        return False
    scores = [signal.inputs, *(each.first for each in signal.stages)]
    return not any(each and each.is_real for each in scores)


def better_probe(training: Training) -> tuple[str, Score] | None:
    """Return what a linear model reads far better than the model does, if anything."""
    if not (signal := of(training)):
        return None
    last = last_features(signal)
    probes = {"the same inputs": None if _compresses(signal) else signal.inputs}
    if last:
        probes[f"the output of {last.name}"] = last.score
    if last and training.is_near_baseline:
        best = max(signal.stages, key=lambda each: each.score.skill)
        probes[f"the output of {best.name}"] = best.score
    better = [
        (name, score)
        for name, score in probes.items()
        if score and (signal.is_behind(score) or _has_missed(training, signal, score))
    ]
    return max(better, key=lambda pair: pair[1].skill, default=None)


def _has_missed(training: Training, signal: ProbeScores, score: Score) -> bool:
    """A weak signal leaves no room to be far behind, but a model may miss it all."""
    has_none = training.is_over and (
        training.loss_left > _NO_GAIN or not signal.model.explained
    )
    is_clear = _is_clear(score) or (has_none and score.certainty > 2 * REAL)
    is_far = signal.model.skill < KEPT * score.skill
    return training.is_near_baseline and is_clear and is_far


@dataclass(frozen=True)
class SignalLoss:
    """The layer after which no probe finds what one found `before` it."""

    stage: LayerScore
    before: str
    score: Score

    @property
    def is_by_noise(self) -> bool:
        return self.stage.role in ("dropout", "random")

    @property
    def is_beyond_any_rate(self) -> bool:
        return self.stage.is_constant or self.is_by_noise

    @property
    def was_kept_at_first(self) -> bool:
        first = self.stage.first
        return bool(first and KEPT * first.skill > max(self.stage.score.skill, 0.01))


def loss_of_signal(training: Training) -> SignalLoss | None:
    signal = of(training)
    if not (signal and signal.stages) or signal.output or _compresses(signal):
        return None
    scores = [signal.inputs, *(each.score for each in signal.stages)]
    # What a later layer has was there before, even where no probe could read it.
    left = np.maximum.accumulate([x.skill if x else 0.0 for x in scores[::-1]])[::-1]
    end, head = int(np.sum(left >= KEPT * left[0])) - 1, head_of(signal)
    has_little = signal.model.skill < KEPT * left[0] and any(map(_is_clear, scores))
    # A last layer that has not learnt passes on little, and is not at fault.
    if not has_little or end in (len(signal.stages), head):
        return None
    kept = (left[1:] + CLEAR) / (left[:-1] + CLEAR)
    at = min((i for i in range(end + 1) if i != head), key=kept.__getitem__)
    narrow = next((x for x in signal.stages[at:head] if x.width <= NARROW), None)
    first = signal.stages[at].first
    is_later = narrow is not signal.stages[at]
    if narrow and is_later and first and first.skill > left[at + 1] + CLEAR:
        # The layers before a bottleneck learn to drop what it cannot carry.
        before = f"the output of {signal.stages[at].name}, with the first weights,"
        return SignalLoss(narrow, before, first)
    before = f"the output of {signal.stages[at - 1].name}" if at else "the inputs"
    score = scores[at]
    return SignalLoss(signal.stages[at], before, score) if score else None


def destroyed(training: Training) -> LayerScore | None:
    """Return the last features, if the steps have ruined them."""
    if not ((signal := of(training)) and (last := last_features(signal))):
        return None
    if not last.first or last.score.skill > KEPT * last.first.skill:
        return None
    # Features that start faint can fade at the smallest steps.
    has_moved = stalls.distance(training) > stalls.STILL
    is_ruined = has_moved and signal.is_behind(last.first)
    return last if is_ruined and not _has_other_cause(training) else None


def is_stuck_by_its_steps(training: Training) -> bool:
    """Whether it misses a signal that is there, and nothing else accounts for that."""
    if not (training.is_near_baseline and better_probe(training)):
        return False
    lost = loss_of_signal(training)
    first = lost and lost.stage.first
    is_from_start = lost and first and first.skill < KEPT * lost.score.skill
    has_stopped = stalls.has_schedule_ended(training)
    return not (is_from_start or has_stopped or _has_other_cause(training))


def _has_other_cause(training: Training) -> bool:
    """Whether the signal could be lost at any rate."""
    signal, lost = of(training), loss_of_signal(training)
    is_penalized = signal is not None and any(x.has_penalty for x in signal.stages)
    is_narrow = lost is not None and lost.stage.width <= NARROW
    is_held = is_penalized or stalls.is_over_regularized(training)
    return is_narrow or is_held or training.setup.has_own_loss


def out_of_scale(training: Training) -> tuple[LayerScore, LayerScore] | None:
    """Return the first and last features, if new weights scale them vastly."""
    signal = of(training)
    if not (signal and training.is_fresh and better_probe(training)):
        return None
    weighted = [x for x in signal.stages[: head_of(signal)] if x.role == "weighted"]
    if len(weighted) < 2 or stalls.distance(training) > stalls.STILL:
        return None
    if not all(each.size for each in weighted):
        # A dead layer passes on nothing at all, which is no matter of scale.
        return None
    first, last = weighted[0], weighted[-1]
    is_far = last.size > GROWN * max(first.size, 1) or last.size < FADED * first.size
    return (first, last) if is_far else None


def in_words(score: Score, other: Score | None = None, whose: str = "yours") -> str:
    """Return "is right 95% of the time", and then ", and yours 51%"."""
    if score.right - score.chance > CLEAR * (1 - score.chance):
        text = f"is right {score.right:.0%} of the time"
        return f"{text}, and {whose} {other.right:.0%}" if other else text
    text = f"explains {score.explained:.0%} of the targets' variance"
    return f"{text}, and {whose} {other.explained:.0%}" if other else text


def compared(training: Training) -> str:
    """Return a sentence on the linear model that does far better, if one does."""
    if not ((better := better_probe(training)) and (signal := of(training))):
        return ""
    subject = f"For the output {signal.output}, a" if signal.output else "A"
    return f"{subject} linear model on {better[0]} {in_words(better[1], signal.model)}."
