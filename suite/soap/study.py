"""Finds the share of a tuned rival's updates in which `SOAP()` reaches its loss."""

import math
import warnings

import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype import SOAP
from suite.rates.scheduled import with_warm_up_and_decay
from suite.soap.workloads import HELD_OUT, PARTS, TUNING, WORKLOADS
from suite.workers import in_processes

_SHORTENED = 1, 2, 3, 4, PARTS
# Each is given the updates of the whole run.
RIVALS = {
    "Adam": lambda updates: with_warm_up_and_decay(keras.optimizers.Adam, updates),
    "Muon": lambda updates: with_warm_up_and_decay(keras.optimizers.Muon, updates),
    "ScheduleFreeAdamW": lambda updates: keras.optimizers.ScheduleFreeAdamW(
        warmup_steps=updates // 10
    ),
}


class Runs:
    """One compiled model, which starts afresh for each run."""

    def __init__(self, workload, optimizer, seed):
        self._workload, self._seed = workload, seed
        self._train, self._test = workload.samples()
        keras.utils.set_random_seed(seed)
        self.model = workload.model(self._train[0])
        self.model.compile(optimizer, workload.loss())
        optimizer.build(self.model.trainable_variables)
        self._variables = [*self.model.variables, *optimizer.variables]
        self._start = [variable.numpy() for variable in self._variables]

    def loss(self, updates, rate=None):
        """Return the held-out loss after a run of so many updates."""
        for variable, value in zip(self._variables, self._start, strict=True):
            variable.assign(value)
        if rate:
            self.model.optimizer.learning_rate = rate
        keras.utils.set_random_seed(self._seed)
        size = self._workload.batch_size
        epochs = math.ceil(updates / (len(self._train[0]) // size))
        x, y = (part[: updates // epochs * size] for part in self._train)
        with warnings.catch_warnings(action="ignore"):
            self.model.fit(x, y, size, epochs, verbose=0)
        loss = self.model.evaluate(*self._test, batch_size=200, verbose=0)
        return np.nan_to_num(loss, nan=np.inf)

    @property
    def state_size(self):
        return sum(math.prod(v.shape) for v in self.model.optimizer.variables)


def share_to_reach(losses, target):
    """Return the share of a whole run that gives `target`, or ∞ if none does.

    It is interpolated between the shortened runs, whose `losses` are given.
    """
    reached = [k for k, loss in enumerate(losses) if loss <= target]
    if not reached:
        return math.inf
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    log_shares = np.log(np.divide(_SHORTENED, PARTS))[around]
    return math.exp(np.interp(target, losses[around][::-1], log_shares[::-1]))


def _judge(case):
    name, seed = case
    workload, row = WORKLOADS[name], {"Workload": name}
    soap = Runs(workload, SOAP(), seed)
    losses = [soap.loss(workload.updates * k // PARTS) for k in _SHORTENED]
    row["SOAP's loss"] = losses[-1]
    for rival, make in RIVALS.items():
        runs = Runs(workload, make(workload.updates), seed)
        best, rate = min((runs.loss(workload.updates, x), x) for x in workload.rates)
        row |= {f"{rival}'s loss": best, f"{rival}'s rate": rate}
        row[f"Share of {rival}'s updates"] = share_to_reach(losses, best)
        if rival == "Adam":
            row["State over Adam's"] = soap.state_size / runs.state_size
    print(name, "by sixths", np.round(losses, 4), row, flush=True)
    return row


def main(args):
    names = args.only or [*(TUNING if args.tuning else HELD_OUT)]
    rows = [*in_processes(_judge, [(name, args.seed) for name in names], args)]
    table = [[key, *(row[key] for row in rows)] for key in rows[0]]
    print(tabulate(table, "firstrow", "github", floatfmt=".3g"))
    for rival in RIVALS:
        shares = [row[f"Share of {rival}'s updates"] for row in rows]
        print(f"Geometric mean, of {rival}'s: {np.exp(np.mean(np.log(shares))):.2f}")
