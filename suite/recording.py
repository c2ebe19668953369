"""What the checks were given during one `fit`. Replaying it needs no back end."""

import dataclasses
import json
from dataclasses import dataclass, field

import numpy as np

from keras_adamtype.diagnosis.checks.engine import Engine, check
from keras_adamtype.diagnosis.facts import journal as journal_facts
from keras_adamtype.diagnosis.facts import probes
from keras_adamtype.diagnosis.facts import setup as setup_facts
from keras_adamtype.diagnosis.facts import training as training_facts
from keras_adamtype.diagnosis.facts.journal import Journal
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import Optimizer, Skips, Training


@dataclass
class Moment:
    """One run of the checks, with what was new since the one before."""

    window: journal_facts.Window | None
    epochs: list[dict]
    setup: Setup | None
    skips: Skips | None
    is_over: bool


@dataclass
class Recording:
    """The facts of each run of the checks during one `fit`."""

    optimizer: Optimizer | None = None
    last_update: int | None = None
    moments: list[Moment] = field(default_factory=list)

    @property
    def setup(self):
        """The latest `Setup` facts."""
        return [each.setup for each in self.moments if each.setup][-1]

    @property
    def losses(self):
        return np.concatenate([x.window.loss for x in self.moments if x.window])

    def replay(self):
        """Return the last findings, and every kind that was ever a problem."""
        engine = Engine()
        journal = setup = None
        findings, warned = [], {}
        for moment in self.moments:
            setup = moment.setup or setup
            training = None
            if moment.window:
                journal = journal or Journal(moment.window.start)
                journal.add_window(moment.window)
            if journal:
                journal.epochs.extend(moment.epochs)
                training = Training(
                    journal,
                    self.optimizer,
                    setup,
                    self.last_update,
                    moment.is_over,
                    began=journal.start,
                )
            facts = {"setup": setup, "training": training, "skips": moment.skips}
            findings = engine.examine(findings, **facts)
            warned |= dict.fromkeys(x.kind for x in findings if not x.is_hint)
        return findings, [*warned]


def recorder():
    """Return a check for a monitor, and a function that gets its `Recording`."""
    calls = []

    @check("recorder")
    def record(setup, training=None, skips=None):
        calls.append((setup, training, skips))

    return record, lambda: _recording(calls)


def _recording(calls):
    """Turn the calls of the recording check into a `Recording`.

    It keeps the first call, the last, and those at which a window was full.
    """
    recording = Recording()
    last_setup = last_window = None
    epochs = 0
    for i, (setup, training, skips) in enumerate(calls):
        window, new_epochs = None, []
        if training:
            window = training.windows[-1]
            later = [x for _, x, _ in calls[i + 1 :] if x and x.step > training.step]
            is_full = not later or any(x is window for x in later[0].windows)
            is_repeated = i + 1 < len(calls) and calls[i + 1][1].step == training.step
            if is_repeated or not is_full:
                continue
            recording.optimizer, recording.last_update = (
                training.optimizer,
                training.last_update,
            )
            new_epochs, epochs = training.epochs[epochs:], len(training.epochs)
        recording.moments.append(
            Moment(
                None if window is last_window else window,
                new_epochs,
                None if setup is last_setup else setup,
                skips if skips and (skips.skipped or skips.is_stuck) else None,
                bool(training and training.is_over),
            )
        )
        last_setup, last_window = setup, window
    return recording


def save(value, path) -> None:
    """Write dataclasses as JSON, and their arrays as one, to about four digits."""
    arrays = []

    def plain(x):
        if isinstance(x, journal_facts.Window):
            # A warm-up is told by the last digits of the rate.
            x = dataclasses.replace(
                x, **{k: _rounded(a) for k, a in vars(x).items() if k != "rate"}
            )
        if dataclasses.is_dataclass(x):
            return {"type": type(x).__name__, **vars(x)}
        if not isinstance(x, np.ndarray):
            return x.item()
        arrays.append(x.ravel())
        return {"array": [x.dtype.char, x.size]}

    text = json.dumps(value, default=plain, separators=(",", ":"))
    # The bytes of one significance lie together, and so compress.
    numbers = np.concatenate(arrays, dtype="float64").view("uint8").reshape(-1, 8)
    np.savez_compressed(path, text=text.encode(), numbers=numbers.T.copy())


def _rounded(x):
    """Round an array of floats to 13 bits, so that it compresses. Pass others on."""
    if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
        return x
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2**13) / 2**13, exponent)


def load(path, *other_types):
    """Read what `save` wrote. `other_types` are further dataclasses that it holds."""
    with np.load(path) as file:
        text, numbers = file["text"].item(), file["numbers"].T.copy()
    numbers, start = numbers.view("float64").ravel(), 0
    types = {x.__name__: x for x in (Moment, Recording, *other_types)}
    for module in setup_facts, training_facts, probes, journal_facts:
        types |= vars(module)

    def restore(x):
        nonlocal start
        if "array" in x:
            dtype, size = x["array"]
            start += size
            return numbers[start - size : start].astype(dtype)
        if not (kind := x.pop("type", None)):
            return x
        fields = {k: tuple(a) if k == "shape" else a for k, a in x.items()}
        return types[kind](**fields)

    return json.loads(text, object_hook=restore)
