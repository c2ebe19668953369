from keras_adamtype.diagnosis.checks import advice, blow_ups
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training

_GUARDED = 1e5  # times the largest gradient so far, which the guard is sure to clip


@check("gradient_spike", "Gradient spike", "data", lasts=True)
def gradient_spike(training: Training) -> Evidence | None:
    """See: One batch throws the loss up, or the run freezes after it.
    Why: An outlier, or a steep place in the loss, gave one huge gradient.
    Fix: optimizer = keras.optimizers.Adam(global_clipnorm=1.0)
    """
    for at, times in blow_ups.spikes(training):
        if blow_ups.is_rebound(training, at) or not (
            harm := blow_ups.spike_harm(training, at)
        ):
            continue
        step, window = int(training.updates[at]), training.window_of(at)
        layers = training.ranked(window.peak_gradient, window.has_gradient)
        message = (
            f"The gradient of update {step:,} was {times:,.0f} times the largest of "
            f"those before it, most of all in {layers[0]}, and {harm}."
        )
        limit = advice.rounded(blow_ups.CLIMBED * training.gradient[at] / times)
        cure = f"`global_clipnorm={limit:g}`"
        is_corrupt = training.gradient[at] > _GUARDED * training.gradient[:at].max()
        if is_corrupt and not training.optimizer.is_guarded:
            cure = advice.guard(training, cure)
        todo = (
            "Look for an outlier in that batch's inputs or targets. To ride out such "
            f"batches, use {cure}."
        )
        if not blow_ups.stands_out(training, at):
            todo = f"Use {cure}: that batch's loss was ordinary, but very steep."
        return Evidence(message, todo, step, layers, {"times": times})
    return None
