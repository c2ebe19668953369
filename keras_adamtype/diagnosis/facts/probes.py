"""How well the targets can be read from the inputs, each layer and the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# A score is real if its certainty exceeds this many standard errors. The best of some
# hundred scores of pure noise stays below it.
REAL = 4.0
# The gap in `Score.skill` at which a model is far behind a probe.
FAR_BEHIND = 0.15


@dataclass(frozen=True)
class Score:
    """How well some predictions match the targets.

    Attributes:
        explained: The share of the targets' variance that the predictions explain.
        certainty: Their correlation with the targets, in standard errors.
        right: The accuracy, where the targets are classes.
        chance: The accuracy of always predicting the commonest class.
    """

    explained: float
    certainty: float
    right: float = math.nan
    chance: float = math.nan

    @property
    def is_real(self) -> bool:
        """Whether the predictions beat a constant by more than noise can explain."""
        return self.certainty > REAL and (
            self.explained > 0 or self.right > self.chance
        )

    @property
    def skill(self) -> float:
        """One score for any task: 0 for a constant prediction, 1 for a perfect one.

        Accuracy counts too, because least squares can rank classes well while it
        explains little variance.
        """
        gain = (self.right - self.chance) / (1 - self.chance)
        return max(self.explained, gain if gain > 0 else 0) * self.is_real


@dataclass(frozen=True)
class LayerScore:
    """A layer, and the score of a linear probe of its output.

    Attributes:
        role: `recurrent`, `embedding`, `pooling`, `normalization`, `dropout`,
            `random`, `weighted` or `other`.
        width: The size of its output's last axis.
        is_constant: Whether all samples give the same output.
        first: The score under the weights that this `fit` began with.
        size: How much its output varies from sample to sample.
        has_penalty: Whether it adds a term to the loss, as a variational layer does.
    """

    name: str
    role: str
    activation: str
    width: int
    is_constant: bool
    score: Score
    first: Score | None = None
    size: float = 1.0
    has_penalty: bool = False


@dataclass(frozen=True)
class Ignored:
    """The classes that the model never predicts."""

    classes: Sequence[int]
    share: float  # of the targets that belong to these classes
    of: int  # the total number of classes
    # How well their predicted probabilities still track them, in standard errors.
    certainty: float


@dataclass(frozen=True)
class ProbeScores:
    """The scores of the model and of linear probes, on part of the training data.

    A probe is a ridge regression to the targets. It is scored on samples that it was
    not fitted to.

    Attributes:
        step: The update at which the scores were measured.
        rows: The number of samples used.
        output: The output's name, if there are several.
        inputs: The score of a probe of the inputs, unless they are text.
        model: The model's score. Under a custom loss, that of a probe of its output.
        stages: The layers, in call order. Measured only if the model does poorly.
        ignored: The classes that the model never predicts.
        padding: The share of a sequence that is padding at its end.
        is_copy: Whether the targets are continuous and have the inputs' shape, as an
            autoencoder's do.
    """

    step: int
    rows: int
    output: str
    inputs: Score | None
    model: Score
    stages: Sequence[LayerScore] = ()
    ignored: Ignored | None = None
    padding: float = 0.0
    is_copy: bool = False

    def is_behind(self, other: Score | None) -> bool:
        """Whether the model does far worse than a probe, beyond the sample's noise."""
        if not other:
            return False
        errors = self.rows * (1 - other.chance if other.chance > 0 else 1)
        return other.skill - self.model.skill > FAR_BEHIND + errors**-0.5

    def by_name(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return each layer's skill by name: now, and with the initial weights."""
        if not self.stages:
            return {}, {}
        now = {"the inputs": self.inputs.skill} if self.inputs else {}
        now |= {each.name: each.score.skill for each in self.stages}
        first = {each.name: each.first.skill for each in self.stages if each.first}
        return now | {"the model itself": self.model.skill}, first
