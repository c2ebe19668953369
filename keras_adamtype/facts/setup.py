"""What is known of a model, its loss and its data, apart from the updates."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from keras_adamtype.facts.data import Entry, Inputs, Order, Overlap, Repeats, Shift
from keras_adamtype.facts.output import BlindMetric, Output
from keras_adamtype.facts.signal import Signal


@dataclass(frozen=True)
class Modes:
    """The trained model's loss on a sample of its training data."""

    training: float
    inference: float
    momentum: float | None  # the highest of its BatchNormalization layers


@dataclass(frozen=True)
class Setup:
    """A custom loop tells nothing of it, and leaves the defaults.

    Attributes:
        baseline_loss: That of the best prediction that ignores the inputs, or a little
            above it.
        lowest_loss: That of predictions that equal the targets.
        is_cross_entropy: Whether a negative loss would show labels out of range.
        has_penalty: Whether a regularizer adds to the loss.
        unused: The variables that the loss does not depend on, or None if unknown.
        has_own_step: Whether a `train_step` or `compute_loss` of the user's may change
            the data, so that nothing seen in it is certain.
        survives_nan: Whether the optimizer skips a bad batch.
        best_by: The metric by which a callback keeps the weights of the best epoch.
        has_statistics: Whether inference uses running statistics.
        rate_setter: The callback or schedule that sets the rate, as code.
        modes: Measured only where the run gives reason to.
        signal: Likewise.
        is_stopped: Whether a callback has ended `fit`.
        unchecked: What could not be measured, in words.
    """

    baseline_loss: float | None = None
    lowest_loss: float = 0.0
    is_cross_entropy: bool = False
    has_penalty: bool = False
    unused: tuple[str, ...] | None = None
    has_own_step: bool = False
    survives_nan: bool = False
    best_by: str = ""
    has_statistics: bool = False
    is_partly_frozen: bool = False
    rate_setter: str = ""
    inputs: Inputs | None = None
    entries: Sequence[Entry] = ()
    outputs: Sequence[Output] = ()
    order: Order = field(default_factory=Order)
    shift: Shift | None = None
    repeats: Repeats | None = None
    overlap: Overlap | None = None
    blind_metric: BlindMetric | None = None
    modes: Modes | None = None
    signal: Signal | None = None
    is_stopped: bool = False
    unchecked: Sequence[str] = ()

    @property
    def keeps_best(self) -> bool:
        return bool(self.best_by)

    @property
    def checked(self) -> list[str]:
        seen = {
            "inputs": self.inputs,
            "their scale": self.entries,
            "targets": self.outputs,
            "the output against its loss": self.outputs,
            "leakage": self.overlap,
            "the model against a linear one": self.signal and self.signal.inputs,
        }
        return [name for name, is_seen in seen.items() if is_seen]
