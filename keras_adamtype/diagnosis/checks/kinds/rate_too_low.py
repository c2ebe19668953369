from keras_adamtype.diagnosis.checks import advice, probes, stalls
from keras_adamtype.diagnosis.checks.advice import part_of
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import SHORTEST_RUN, SOLVED, Training

EARLY_END = 0.3  # of the run
_SPENT = 0.1  # of the highest rate


@check("rate_too_low", "Learning rate too low", "optimizer")
def rate_too_low(training: Training) -> Evidence | None:
    """See: The loss falls very slowly, or stops as a schedule ends.
    Why: The steps are too small to get anywhere in this run.
    Fix: optimizer = keras.optimizers.Adam(learning_rate=0.005)  # as suggested
    """
    if training.optimizer.is_auto:
        return None
    rate, moved = float(training.rate.max()), stalls.distance(training)
    layers = training.ranked(-training.relative(training.late.distance))
    figures = {"learning_rate": rate, "distance": moved}
    if ended := _early_end(training):
        return Evidence(*_of_the_schedule(training, ended), ended, layers, figures)
    is_behind = probes.compared(training)
    is_still = is_behind and moved < stalls.SHORT_WAY and training.is_over
    if not (layers and (is_still or stalls.is_too_slow(training))):
        return None
    lost = probes.loss_of_signal(training)
    if (lost and lost.is_beyond_any_rate) or probes.out_of_scale(training):
        return None
    has_suspects = stalls.suspects(training) or lost or probes.finds_nothing(training)
    if has_suspects and stalls.reach(training) > stalls.NOWHERE:
        return None
    if training.rate.mean() < _SPENT * rate:
        ended = int(training.updates[training.rate > _SPENT * rate].max()) + 1
        return Evidence(*_of_the_schedule(training, ended), ended, layers, figures)
    suggested = figures["suggested_learning_rate"] = advice.higher_rate(training, rate)
    message = (
        f"In {training.count:,} updates the kernels have moved by "
        f"{part_of(moved)} their size, {layers[0]} the least, though much is left to "
        f"learn. {is_behind}"
    )
    todo = advice.about_the_rate(training, rate, suggested)
    return Evidence(message.strip(), todo, training.start + 1, layers, figures)


def _early_end(training: Training) -> int | None:
    """Return the update from which the rate has been next to nothing, if too soon."""
    start, rate = training.start, training.rate
    is_due = training.is_over and training.step - start >= SHORTEST_RUN
    is_zero = not training.late.rate.any()
    if not (is_due or training.has_had_time):
        return None
    if not (is_zero or stalls.has_schedule_ended(training)):
        return None
    alive = training.updates[rate > stalls.SCHEDULE_ENDED * rate.max()]
    ended = int(alive.max(initial=start)) + 1
    used = (ended - start) / ((training.last_update or training.step) - start)
    if is_zero and used < 1 / 2 and not training.loss_left < SOLVED:
        return ended
    has_more = stalls.has_consistent_gradient(training) or probes.better_probe(training)
    return ended if has_more and used <= EARLY_END else None


def _of_the_schedule(training: Training, ended: int) -> tuple[str, str]:
    peak, setter = training.rate.max(), training.setup.rate_setter
    todo = advice.about_the_rate(training, peak, ended=True)
    if not peak:
        by = f", set by {setter}" if setter else ""
        return f"The rate has been 0 from the start{by}.", todo
    return (
        f"{setter or 'The schedule'} took the rate from {peak:.3g} to "
        f"{training.rate[-1]:.3g}, with much left to learn. The weights have hardly "
        f"moved since update {ended:,}."
    ), todo
