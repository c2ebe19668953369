"""Trains all runs of one family and optimizer, each beside its healthy twin.

The twin is the same model with no fault, at a good learning rate.
"""

import dataclasses
import sys
from pathlib import Path

from suite.families import FAMILIES
from suite.labels import HEALTHY
from suite.recording import load, save
from suite.runs import Run
from suite.scenarios import ADAPTIVE, OPTIMIZERS, SCENARIOS, Scenario
from suite.scoring import judge
from suite.training import Trainer

# The learning rates among which the twin's is chosen, as multiples of a usual one.
_LADDER = (0.1, 0.3, 1, 3, 10)
_SEEDS = (0, 1)


def generate(family: str, optimizer: str) -> list[Run]:
    """Find a good learning rate, then train the twins and every chosen scenario."""
    trainer = Trainer(family, optimizer, Scenario(), 1e-3)
    untrained = trainer.train("untrained", Scenario(), 0.0, 0)
    ladder = [
        trainer.train("ladder", Scenario(), r, 0)
        for r in _ladder_rates(family, optimizer)
    ]
    # An ordinary good rate: the lowest that gets within 5% of the best progress.
    best = min(run.loss for run in ladder)
    baseline = _baseline_loss(untrained)
    twin = next(r for r in ladder if r.loss - best <= 0.05 * abs(baseline - best))
    twins = {0: twin, 1: trainer.train("another_seed", Scenario(), twin.rate, 1)}

    runs = []

    def keep(run, cause, twin_loss):
        runs.append(
            dataclasses.replace(
                run, cause=cause, twin_loss=twin_loss, untrained_loss=baseline
            )
        )

    for run in ladder:
        keep(run, "rate_too_high" if run.rate > twin.rate else None, twin.loss)
    keep(twins[1], None, twins[1].loss)
    for index, (name, scenario) in enumerate(SCENARIOS.items()):
        if name == "another_seed" or not _is_chosen(family, optimizer, index, scenario):
            continue
        seed = 0 if scenario.is_structural else _SEEDS[(index + len(optimizer)) % 2]
        rate = twin.rate * scenario.rate
        scenario_trainer = (
            Trainer(family, optimizer, scenario, rate)
            if scenario.is_structural
            else trainer
        )
        if run := scenario_trainer.train(name, scenario, rate, seed, twin.rate):
            # Rounding is to blame only for what float32 does better at the same rate.
            other = (
                trainer.train(name, Scenario(), rate, 0)
                if scenario.dtype
                else twins[seed]
            )
            keep(run, scenario.cause, other.loss)
    return runs


def follow(runs: list[Run]) -> None:
    """Repeat each broken run with the suggested rate or ε, and fill `followed`."""
    plain = None
    for run in runs:
        figures = judge(run).suggestion
        if not figures or (key := str(figures)) in run.followed:
            continue
        scenario = SCENARIOS.get(run.scenario, Scenario())
        rate = figures.get("suggested_learning_rate", run.rate)
        if epsilon := figures.get("suggested_epsilon"):
            scenario = dataclasses.replace(scenario, options={"epsilon": epsilon})
        if scenario.is_structural:
            trainer = Trainer(run.family, run.optimizer, scenario, rate)
        else:
            trainer = plain = plain or Trainer(
                run.family, run.optimizer, scenario, rate
            )
        run.followed[key] = trainer.train(run.scenario, scenario, rate, run.seed).loss


def investigate(runs: list[Run]) -> None:
    """Fill `by_trial` for each healthy run, and each that the monitor got wrong."""
    for run in runs:
        verdict = judge(run)
        is_open = verdict.is_broken and not verdict.is_right
        if (is_open or verdict.label == HEALTHY) and run.by_trial is None:
            scenario = SCENARIOS.get(run.scenario, Scenario())
            trainer = Trainer(run.family, run.optimizer, scenario, run.rate)
            run.by_trial = trainer.investigate(scenario, run.rate, run.seed)


def _baseline_loss(untrained: Run) -> float:
    """Return the loss of a model that has learnt nothing from its inputs."""
    baseline = untrained.recording.setup.baseline_loss
    return untrained.loss if baseline is None else min(untrained.loss, baseline)


def _ladder_rates(family: str, optimizer: str) -> list[float]:
    centre = 1e-3 if optimizer in ADAPTIVE else FAMILIES[family].sgd_rate
    # Without momentum, Keras' SGD needs ten times the rate for the same steps.
    centre *= 5 if optimizer == "keras.SGD" else 1
    return [centre * factor for factor in _LADDER]


def _is_chosen(family: str, optimizer: str, index: int, scenario: Scenario) -> bool:
    """Whether to run the scenario at `index` with this family and optimizer.

    Compiling is slow, so a structural scenario gets only one of our optimizers and one
    of Keras', which take turns.
    """
    if optimizer not in scenario.optimizers:
        return False
    if scenario.memorizes:
        return not FAMILIES[family].score
    if not scenario.is_structural:
        return True
    is_keras = optimizer.startswith("keras")
    peers = [
        o
        for o in OPTIMIZERS
        if o in scenario.optimizers and o.startswith("keras") == is_keras
    ]
    return (
        optimizer == peers[([*FAMILIES].index(family) + index + is_keras) % len(peers)]
    )


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        job = path.stem.split("-")
        runs = load(path, Run) if path.exists() else generate(*job)
        follow(runs)
        investigate(runs)
        save(runs, path)
