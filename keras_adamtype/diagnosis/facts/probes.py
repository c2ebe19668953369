"""How well the targets can be read from the inputs, each layer and the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Standard errors. The best of some hundred scores of noise stays below.
REAL = 4.0
# A share of all that there is to gain over a constant prediction.
FAR_BEHIND = 0.15


@dataclass(frozen=True)
class Score:
    """How well some guesses match the targets.

    Attributes:
        explained: The share of the targets' variance.
        certainty: By how many standard errors the guesses go with the targets.
        right: The accuracy, where the targets are classes.
        chance: That of the commonest class.
    """

    explained: float
    certainty: float
    right: float = math.nan
    chance: float = math.nan

    @property
    def is_real(self) -> bool:
        return self.certainty > REAL and (
            self.explained > 0 or self.right > self.chance
        )

    @property
    def skill(self) -> float:
        """From 0 for a constant, to 1. Least squares rank classes well, but timidly."""
        gain = (self.right - self.chance) / (1 - self.chance)
        return max(self.explained, gain if gain > 0 else 0) * self.is_real


@dataclass(frozen=True)
class LayerScore:
    """A layer, and the score of a linear probe of its output.

    Attributes:
        role: `recurrent`, `embedding`, `pooling`, `normalization`, `dropout`,
            `random`, `weighted` or `other`.
        width: The size of its output's last axis.
        is_constant: Whether all rows give the same output.
        first: The score under the weights that this `fit` began with.
        size: How much its output varies from row to row.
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
    share: float  # of the targets
    of: int  # classes in all
    certainty: float  # with which their probabilities go with them all the same


@dataclass(frozen=True)
class ProbeScores:
    """Measured on some of the training rows. A probe is scored on rows new to it.

    Attributes:
        step: The update at which it was measured.
        output: The output's name, if there are several.
        inputs: The score of a linear model on the inputs, unless they are text.
        model: That of the model. Under a loss of the user's, of a probe of its output.
        stages: In the order of their calls. Measured only if the model does poorly.
        padding: The share of a sequence that is filler at its end.
        is_copy: Whether the targets are amounts in the inputs' shape. An autoencoder is
            meant to pass on less than a linear model does.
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
        """Return the skills to draw, and those with the first weights."""
        if not self.stages:
            return {}, {}
        now = {"the inputs": self.inputs.skill} if self.inputs else {}
        now |= {each.name: each.score.skill for each in self.stages}
        first = {each.name: each.first.skill for each in self.stages if each.first}
        return now | {"the model itself": self.model.skill}, first
