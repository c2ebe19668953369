"""Draws programs so that each covers many new pairs of options."""

import itertools
import random

from suite.generated import choices

_ATTEMPTS = 20
# Where no option covers more, the default is this much likelier than all the others
# together. Plainer programs are quicker, and their failures are easier to read.
_DEFAULT_ODDS = 2
_WITHOUT_A_DEFAULT = "tool", "layer", "data", "optimizer", "structure"
# These are drawn first, whatever they cover. Otherwise most programs would be eager or
# interrupted, since those have the most pairs.
_BY_CHANCE = "tool", "execution", "interrupt"


def pairs_of(chosen):
    return {frozenset(pair) for pair in itertools.combinations(chosen.values(), 2)}


def allowed_pairs(backend):
    """Return the pairs of options that no conflict forbids, in a fixed order."""
    conflicts = choices.conflicts_on(backend)
    return [
        frozenset(pair)
        for two in itertools.combinations(choices.options_on(backend).values(), 2)
        for pair in itertools.product(*two)
        if frozenset(pair) not in conflicts
    ]


def programs(backend, seed):
    """Yield programs without end. When all pairs are covered, it covers them again."""
    rng = random.Random(f"{backend} {seed}")
    options, conflicts = choices.options_on(backend), choices.conflicts_on(backend)
    pairs = allowed_pairs(backend)
    while True:
        uncovered, used = set(pairs), set()
        shuffled = rng.sample(pairs, len(pairs))
        # The first pass takes each option once, so that a small sample has them all.
        for is_first_pass, pair in itertools.product((True, False), shuffled):
            if pair not in uncovered or (is_first_pass and pair <= used):
                continue
            attempts = (
                _complete(pair, options, conflicts, uncovered, rng)
                for _ in range(_ATTEMPTS)
            )
            # Two options may exclude each other through a third choice.
            if chosen := next(filter(None, attempts), None):
                uncovered -= pairs_of(chosen)
                used.update(chosen.values())
                yield chosen


def _complete(pair, options, conflicts, uncovered, rng):
    """Return a program that has this pair, or None at a dead end."""
    chosen = {choices.CHOICE_OF[option]: option for option in pair}
    for name in [*_BY_CHANCE, *rng.sample(list(options), len(options))]:
        if name in chosen:
            continue
        gains = {}
        for option in options[name]:
            new_pairs = {frozenset((option, other)) for other in chosen.values()}
            if new_pairs.isdisjoint(conflicts):
                gains[option] = 0 if name in _BY_CHANCE else len(new_pairs & uncovered)
        if not gains:
            return None
        best = [option for option in gains if gains[option] == max(gains.values())]
        weights = [1] * len(best)
        if best[0] == options[name][0] and name not in _WITHOUT_A_DEFAULT:
            weights[0] = _DEFAULT_ODDS * max(len(best) - 1, 1)
        chosen[name] = rng.choices(best, weights)[0]
    return {name: chosen[name] for name in options}
