"""Summaries of the user's data. None of them holds a row of it."""

from dataclasses import dataclass

# Two means, in spreads; and two spreads, as a factor.
_APART, _WIDER = 0.7, 1.7


@dataclass(frozen=True)
class Flaw:
    """A NaN, an infinity or a sentinel such as −9999."""

    name: str  # of the array, as code: `x`, or `x["age"]`
    value: float
    row: int
    column: str  # empty, unless the array is a table


@dataclass(frozen=True)
class Inputs:
    """The arrays that go into the model."""

    is_constant: bool = False  # all rows are alike, in every input
    low: float = 0.0
    high: float = 0.0
    flaw: Flaw | None = None  # one that the model does not take out by itself


@dataclass(frozen=True)
class Entry:
    """What reaches a layer with weights before any weight has acted on it."""

    layer: str
    low: float
    high: float
    size: float  # the root mean square of the largest column
    widest: float  # the spreads of columns that are seldom zero
    narrowest: float
    is_frozen: bool
    is_normalized: bool = False  # the next layer undoes their common scale


@dataclass(frozen=True)
class Targets:
    """Those of one output that count: not masked, ignored or of weight 0."""

    shape: tuple[int, ...]  # of one
    rows: int  # that were seen
    is_complete: bool  # `low`, `high` and `flaw` are of the whole data set
    low: float
    high: float
    centre: float  # the median
    spread: float  # without outliers
    is_whole: bool
    distinct: int
    # The shares of rows whose last axis sums to 0, to over 1, and to anything but 1.
    empty: float
    several: float
    unnormalized: float
    flaw: Flaw | None = None
    outliers: int = 0  # batches with an amount far beyond 99% of the others


@dataclass(frozen=True)
class Order:
    """How the rows follow each other."""

    # From 0 in a random order, to 1 where a class only changes when it is used up.
    sortedness: float = 0.0
    # The share of the rows cut off by `validation_split` whose class is too frequent
    # there, or whose value is beyond all training targets; and the same for classes
    # that training lacks.
    unlike: float = 0.0
    unseen: float = 0.0
    has_one_class: bool = False


@dataclass(frozen=True)
class Shift:
    """How the validation inputs differ from the training inputs."""

    name: str
    means: tuple[float, float]  # training, then validation
    spreads: tuple[float, float]

    @property
    def excess(self) -> float:
        """The difference, where 1 is more than samples and augmentation account for."""
        small, large = sorted(self.spreads)
        if not large > 0:
            return 0.0
        apart = abs(self.means[0] - self.means[1]) / large
        return max(apart / _APART, large / max(small, 1e-9 * large) / _WIDER)


@dataclass(frozen=True)
class Repeats:
    """How rows recur within the first epoch, as far as they were seen."""

    rows: int
    distinct: int
    # The share of rows that the batch before had too, beyond what chance explains.
    echo: float
    is_rich: bool  # no two rows would be equal by chance


@dataclass(frozen=True)
class Overlap:
    """The validation rows whose inputs are among the training rows that were seen."""

    rows: int
    found: int
    chance: float  # the share that natural duplicates explain
    searched: int  # training rows
    total: int | None  # of those, where that is known
    batch_size: int
    is_split: bool  # by `validation_split`
