import math

from keras_adamtype.diagnosis.checks import setup_faults
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import Fault, certain, suspect
from keras_adamtype.diagnosis.facts.setup import Output, Setup
from keras_adamtype.diagnosis.facts.training import HARDLY_BETTER, Training

OUT_OF_REACH = 0.1  # of the targets' variance
FLOOR = 0.3  # of the baseline
_SLACK = 0.01
_WITH_LOGITS: dict[str | None, str] = {
    "sparse_categorical_crossentropy": "SparseCategoricalCrossentropy",
    "categorical_crossentropy": "CategoricalCrossentropy",
    "binary_crossentropy": "BinaryCrossentropy",
}


@check("output_mismatch", "The output does not fit the loss", "loss")
def output_mismatch(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: Accuracy stays at chance, or the loss is stuck, exactly 0, or NaN.
    Why: The last layer cannot give what the loss or the targets need.
    Fix: loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    """
    faults = [
        fault
        for output in setup.outputs
        if (fault := _of_task(output) or _of_shapes(output) or _of_range(output))
    ]
    if not faults:
        return None
    message, todo, is_certain = max(faults, key=lambda fault: fault.is_certain)
    if is_certain:
        return certain(setup, message, todo)
    # On TensorFlow, a cross-entropy gets the logits of Keras' own sigmoid and softmax.
    if all(each.keeps_logits for each in setup.outputs):
        return suspect(message, todo, ())
    is_harmful = setup_faults.stays_above(training, HARDLY_BETTER)
    return suspect(message, todo, setup_faults.symptoms(training), is_harmful)


def _end_with(units: int, activation: str, loss: str = "") -> str:
    under = f', under `loss="{loss}_crossentropy"`' if loss else ""
    return f'End with `Dense({units}, activation="{activation}")`{under}.'


def _linear(output: Output) -> str:
    return f"Take the activation off the last layer: `Dense({output.units})`."


def _reach(output: Output) -> str:
    low, high = output.low + 0, output.high + 0
    if high < math.inf and low > -math.inf:
        return f"{output.subject} can only lie between {low:.3g} and {high:.3g}"
    side = f"above {high:.3g}" if high < math.inf else f"below {low:.3g}"
    return f"{output.subject} cannot go {side}"


def _of_task(output: Output) -> Fault | None:
    targets, task, subject = output.targets, output.task, output.subject
    is_single = math.prod(targets.shape[len(output.shape) - 1 :]) == 1
    is_many = is_single and targets.is_whole and targets.low >= 0
    is_many &= targets.distinct > 2 and targets.high < 2 * targets.distinct
    by_classes = _end_with(1, "sigmoid", "binary")
    if is_many:
        by_classes = _end_with(int(targets.high) + 1, "softmax", "sparse_categorical")
    elif task == "one_hot" and not is_single:
        by_classes = _end_with(targets.shape[-1], "softmax")
    if output.units == 1 and output.is_distribution:
        todo = _linear(output) if task == "regression" else by_classes
        return Fault(f"{subject} is a softmax over one unit, which is always 1.", todo)
    if output.shape[-1:] == (1,) and task in ("sparse", "one_hot"):
        message = f"{subject} has one unit, and a categorical loss needs one per class."
        return Fault(message, by_classes)
    if task == "binary" and is_many and len(output.shape) == 1:
        message = f"The targets{output.of} are {targets.distinct} classes"
        return Fault(f"{message}, but the loss is for two.", by_classes)
    chooses_one = task == "one_hot" or (task == "binary" and output.is_distribution)
    are_bits = targets.is_whole and targets.high == 1 and not is_single
    if chooses_one and are_bits and targets.several > setup_faults.MANY_ROWS:
        return Fault(
            f"{targets.several:.0%} of the targets{output.of} have several classes, "
            "but a softmax or a categorical loss can only choose one.",
            _end_with(output.units, "sigmoid", "binary"),
        )
    return None


def _of_shapes(output: Output) -> Fault | None:
    targets, task = output.targets, output.task
    given, wanted = math.prod(targets.shape), math.prod(output.shape)
    message = (
        f"{output.subject} has the shape {(None, *output.shape)}, and its targets "
        f"{(None, *targets.shape)}"
    )
    if output.mixes_rows:
        message += ", so the loss compares each prediction with every target."
        return Fault(message, f"Use `y = y.reshape{(-1, *output.shape)}`.")
    if task == "sparse" and given == wanted > 1:
        todo = 'Use `loss="categorical_crossentropy"`.'
        return Fault(f"{message}: they are one-hot.", todo)
    if task in (None, "sparse") or given == wanted:
        return None
    are_classes = targets.is_whole and 0 <= targets.low <= targets.high < output.units
    is_classifier = task != "regression" or output.is_probability
    if are_classes and is_classifier and given * output.units == wanted:
        todo = _end_with(output.units, "softmax", "sparse_categorical")
        return Fault(f"{message}: they are class numbers.", todo)
    todo = f"End with one unit for each target: `Dense({(targets.shape or (1,))[-1]})`."
    if len(output.shape) > max(len(targets.shape), 1):
        todo = "Put `Flatten()` before the last layer, or drop `return_sequences=True`."
    return Fault(f"{message}, which the loss cannot pair one to one.", todo)


def _of_range(output: Output) -> Fault | None:
    targets, reach = output.targets, _reach(output)
    if output.out_of_reach > OUT_OF_REACH:
        seen = f"its targets run from {targets.low:.3g} to {targets.high:.3g}"
        return Fault(f"{reach}, but {seen}.", _linear(output))
    if output.floor > FLOOR:
        return Fault(
            f"{reach}, which keeps the loss above {output.floor:.0%} of a constant "
            "prediction's. Without that bound it can reach 0: it may expect logits.",
            _linear(output),
        )
    if output.task in (None, "regression"):
        return None
    return _of_logits(output) if output.from_logits else _of_probabilities(output)


def _of_logits(output: Output) -> Fault | None:
    if output.is_probability:
        message = f"{output.subject} gives probabilities, but the loss expects logits."
        return Fault(
            message,
            "Give the loss `from_logits=False`.",
            is_certain=not output.keeps_logits,
        )
    if output.low >= 0 or output.high - output.low <= 2:
        message = f"{_reach(output)}, but the loss reads it as logits."
        return Fault(
            message,
            _linear(output),
            is_certain=output.low >= 0 and output.task == "binary",
        )
    return None


def _of_probabilities(output: Output) -> Fault | None:
    activation = "sigmoid" if output.task == "binary" else "softmax"
    todo, subject = _end_with(output.units, activation), output.subject
    if output.low == -math.inf and output.high == math.inf:
        if name := _WITH_LOGITS.get(output.loss):
            todo = f"Use `loss=keras.losses.{name}(from_logits=True)`."
        return Fault(
            f"{subject} gives logits, but the loss expects probabilities.", todo
        )
    if output.low < -_SLACK or output.high > 1 + _SLACK:
        message = f"{subject} can leave the range from 0 to 1"
        return Fault(f"{message}, but the loss expects probabilities.", todo)
    if activation == "softmax" and output.is_probability and not output.is_distribution:
        message = f"{subject} does not sum to 1 over the classes, as the loss expects."
        # A cross-entropy divides by the sum, and so often gets by.
        return Fault(message, todo, is_certain=output.loss == "kl_divergence")
    return None
