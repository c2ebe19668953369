import numpy as np

from keras_adamtype.diagnosis.checks import probes, stalls
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import NO_BETTER, SOLVED, Training
from keras_adamtype.records.updates import LONG_WINDOW

MOST = 0.5


@check("no_gradient", "No gradient", "layer")
def no_gradient(training: Training) -> Evidence | None:
    """See: Part of the model never changes.
    Why: An operation with no derivative, ReLUs that are all off, or all-zero weights.
    Fix: layers.Dense(64, "relu", kernel_initializer="he_normal")  # not "zeros"
    """
    return _cut_off(training) or _dying(training)


def _dying(training: Training) -> Evidence | None:
    dead, sizes = training.dead_units, training.optimizer.sizes
    known = ~np.isnan(dead)
    share = dead[known] @ sizes[known] / sizes[known].sum()
    # A loss that is solved gives no gradient either.
    if not (
        share > MOST and training.count > LONG_WINDOW and training.loss_left > SOLVED
    ):
        return None
    layers = training.ranked(dead, known)
    return Evidence(
        f"{share:.0%} of the units have died, most of all those of {layers[0]}: no "
        "row gives them a gradient any more.",
        'Use `activation="leaky_relu"`, whose units cannot die.',
        layers=layers,
        figures={"dead_share": share},
        is_hint=True,
    )


def _cut_off(training: Training) -> Evidence | None:
    optimizer, late, unused = training.optimizer, training.late, training.setup.unused

    idle = float(np.mean(training.first.gradient_norm == 0))
    # Units that have died stay so, but these gradients come back.
    is_by_batch = late.gradient_norm.any() and late is not training.first
    if (
        idle > MOST
        and is_by_batch
        and training.is_fresh
        and training.setup.has_own_loss
    ):
        return Evidence(
            f"{idle:.0%} of the first batches give no gradient at all.",
            "Your loss finds nothing to compare in them: build each batch from a "
            "few classes, so that it holds pairs.",
            1,
        )

    recent = [w for w in training.full if w.end > late.end - LONG_WINDOW]
    cut = np.all([stalls.lacks_gradient(training, w) for w in recent], 0) & (
        optimizer.sizes > 0
    )
    if not cut.any() or late.end - training.start < LONG_WINDOW:
        return None
    if not (cut := cut & ~np.isin(optimizer.names, unused or ())).any():
        return None
    step = training.since(
        lambda window: bool(stalls.lacks_gradient(training, window)[cut].all())
    )
    # If unused layers are unknown, trust only a cut that includes the first variable.
    is_from_start = step == 1 and training.is_fresh and (unused is not None or cut[0])
    if not (is_from_start or training.loss_left > NO_BETTER):
        # A loss with a margin, or a clipped one, ends this way when all is well.
        return None
    if not is_from_start and _has_no_use_for_units(training):
        return None
    layers = training.ranked(np.zeros(len(cut)), cut)
    last = optimizer.names[np.flatnonzero(cut)[-1]]
    more = f" and {cut.sum() - 1} more" * bool(cut.sum() > 1)
    message = f"No gradient reaches {layers[0]}{more}, which therefore cannot learn."
    if not late.has_gradient[cut].all():
        todo = (
            f"Look between {last} and the loss for an operation with no derivative, "
            "such as `argmax`, `round` or a cast."
        )
    else:
        todo = (
            f"Look next to {last} for ReLUs that are all off, a saturated activation, "
            "weights that all start at zero, or an operation with no derivative."
        )
    return Evidence(message, todo, step, layers, {"variables": cut.sum()})


def _has_no_use_for_units(training: Training) -> bool:
    """Units that carry no signal, or are penalized, die. That is only an effect."""
    lost = probes.loss_of_signal(training)
    is_by_noise = lost is not None and lost.is_by_noise
    is_held = training.setup.has_penalty or stalls.is_over_regularized(training)
    return is_by_noise or is_held or probes.finds_nothing(training)
