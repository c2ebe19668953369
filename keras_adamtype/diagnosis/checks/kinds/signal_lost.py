from keras_adamtype.diagnosis.checks import probes, stalls
from keras_adamtype.diagnosis.checks.advice import INVESTIGATE
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training

# Padding is blamed if it fills this share of a sequence.
_PADDED = 0.2
_SATURATING = "sigmoid", "tanh", "softmax"
# Advice for each `LayerScore.role`, where nothing more specific is known.
_ADVICE_BY_ROLE = {
    "recurrent": (
        "The layer forgets before the sequence ends. Give it `return_sequences=True`, "
        "and follow it with `GlobalMaxPooling1D()`."
    ),
    "embedding": (
        "An embedding takes integers below `input_dim`. Give it unscaled ids, and "
        "give continuous features to a `Dense` layer instead."
    ),
    "pooling": "Pooling forgets where things are: put `Flatten()` in its place.",
    "normalization": (
        "The normalization erases the differences between samples: remove it, or "
        "check its `axis`."
    ),
    "dropout": "Dropout's `rate` is the share that is dropped, not kept: try 0.2.",
    "random": (
        "The augmentation is too strong for values of this size: weaken it, and set "
        "its `value_range` if it has one."
    ),
    "other": (
        "Print the layer's output for two samples, and check each `axis` and reshape "
        "in it."
    ),
}


@check("signal_lost", "The signal is lost at a layer", "layer")
def signal_lost(training: Training) -> Evidence | None:
    """See: Accuracy stays near chance, and every prediction is much the same.
    Why: One layer loses the information: padding, dead units, a wrong axis.
    Fix: layers.Embedding(20_000, 64, mask_zero=True)  # as suggested for that layer
    """
    if ends := probes.misscaled_layers(training):
        first, last = ends
        return Evidence(
            f"The values' spread goes from {first.size:.2g} after {first.name} to "
            f"{last.size:.2g} after {last.name}. "
            f"{probes.comparison_with_linear_model(training)}",
            'Give the layers `kernel_initializer="he_normal"`.',
            training.start + 1,
            [last.name],
        )
    if stalls.is_over_regularized(training):
        return None
    if not (lost := probes.lost_signal(training)):
        return None
    if stalls.is_too_slow(training) and not lost.is_beyond_any_rate:
        # A layer that has hardly moved may yet learn to pass it on.
        return None
    stage = lost.stage
    scores = probes.describe_score(
        lost.score, stage.score, f"on the output of {stage.name}"
    )
    message = f"A linear model on {lost.before} {scores}."
    if stage.is_constant:
        message += " That layer gives nearly the same output for every sample."
    if lost.was_kept_at_first:
        message += " Before training it kept the signal."
    figures = {"before": lost.score.explained, "after": stage.score.explained}
    fix = _advice(training, lost)
    return Evidence(message, fix, training.start + 1, [stage.name], figures)


def _advice(training: Training, lost: probes.LostSignal) -> str:
    """Return the most specific advice for the layer that loses the signal."""
    stage = lost.stage
    setup = training.setup
    assert setup.signal
    if stage.role == "recurrent" and setup.signal.padding > _PADDED:
        return (
            f"The last {setup.signal.padding:.0%} of a sequence is padding, during "
            "which the layer forgets. Mask the padding with "
            "`Embedding(..., mask_zero=True)` or `Masking()`, or pad in front."
        )
    penalized = [layer.name for layer in setup.signal.stages if layer.has_penalty]
    if lost.was_kept_at_first and penalized:
        return (
            f"The penalty that {penalized[0]} adds outweighs the data: make it 100 "
            "times weaker, or sum the other loss over a sample's values."
        )
    if (
        stage.width <= probes.NARROW
        and stage.role == "weighted"
        and not stage.is_constant
    ):
        return (
            f"With a width of {stage.width}, the layer is too narrow: give it 32 "
            "units or more."
        )
    if lost.was_kept_at_first and training.setup.has_own_loss:
        return (
            "Your loss lets the outputs collapse to one point. Check that each batch "
            "holds the pairs that it needs."
        )
    if stage.activation == "softmax":
        return (
            "A softmax belongs at the end, over two classes or more: remove this one."
        )
    if stage.role not in ("weighted", "other") or not stage.activation:
        return _ADVICE_BY_ROLE.get(stage.role, _ADVICE_BY_ROLE["other"])
    if stage.activation in _SATURATING:
        return 'Its units are saturated: use `activation="relu"`.'
    if setup.is_partly_frozen:
        return INVESTIGATE
    if stage.activation == "relu" and (stage.is_constant or lost.was_kept_at_first):
        return 'Its units are off: use `activation="leaky_relu"`.'
    return "The initial weights may be at fault: keep the default `kernel_initializer`."
