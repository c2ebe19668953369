from keras_adamtype.checks import probes
from keras_adamtype.checks.engine import Evidence, check
from keras_adamtype.facts.setup import Setup, UnfitMetric
from keras_adamtype.facts.training import Training

_BY_TASK = {
    "sparse": "SparseCategoricalAccuracy",
    "one_hot": "CategoricalAccuracy",
    "binary": "BinaryAccuracy",
}


@check("metric_mismatch", "The metric does not fit", "evaluation")
def metric_mismatch(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: The loss falls, while accuracy stays at 0 or at one value.
    Why: The metric counts classes, and these targets or outputs are not what it takes.
    Fix: model.compile(optimizer, "mse", metrics=["mae"])  # as suggested
    """
    if not (metric := setup.unfit_metric):
        return _inverted(training) if training else None
    message = (
        f"`{metric.name}`{metric.output.of} gives {metric.perfect:.2g} for predictions "
        f"that are all right, and {metric.wrong:.2g} for ones that are all wrong."
    )
    if _is_of_amounts(metric):
        message = f"`{metric.name}`{metric.output.of} counts classes, but the targets "
        message += "are amounts, so it says nothing of the model."
    figures = {"perfect": metric.perfect, "wrong": metric.wrong}
    return Evidence(message, f"Use `metrics=[{_fitting(metric)}]`.", 0, figures=figures)


def _inverted(training: Training) -> Evidence | None:
    found, outputs = probes.of(training), training.setup.outputs
    if not (found and training.epochs and len(outputs) == 1 and not outputs[0].task):
        return None
    score, logs = found.model, training.epochs[-1]
    name = next((x for x in logs if x in ("acc", "accuracy", "binary_accuracy")), None)
    if not (name and score.skill > 1 / 2 and logs[name] < 1 - score.chance):
        return None
    if outputs[0].units > 1 or score.chance < 1 / 2:
        return None
    return Evidence(
        f"`{name}` is {logs[name]:.2g}, yet a linear model on the output "
        f"{probes.in_words(score)}: a low output means class 1, as a distance does.",
        "Use a metric of your own: `lambda y, output: (output < 0.5) == (y > 0.5)`.",
        0,
    )


def _is_of_amounts(metric: UnfitMetric) -> bool:
    output = metric.output
    return output.task in ("regression", "binary") and output.targets.distinct > 2


def _fitting(metric: UnfitMetric) -> str:
    output = metric.output
    if _is_of_amounts(metric):
        return '"mae"'
    name, options = _BY_TASK.get(output.task or "", "BinaryAccuracy"), ""
    if "IoU" in metric.kind:
        name, options = {
            "sparse": ("MeanIoU", f"{output.units}, sparse_y_pred=False"),
            "one_hot": ("OneHotMeanIoU", f"{output.units}"),
        }.get(output.task or "", ("BinaryIoU", ""))
    if name.startswith("Binary") and output.from_logits:
        options = "threshold=0"
    return f"keras.metrics.{name}({options})"
