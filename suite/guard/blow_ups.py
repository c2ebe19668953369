"""How many blow-ups each remedy saves, and what recovery does to healthy runs."""

import collections
import functools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import jax
import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype import Adam
from suite.compiled_loop import State
from suite.guard import meant
from suite.guard.genuine import GENUINE
from suite.guard.meant import EPOCHS
from suite.guard.others import OTHERS
from suite.rates import problems
from suite.rates.training import Runs
from suite.training import BATCH

TUNING = (
    "mlp large_targets batch_norm deep_and_narrow likelihood residual cnn relu_lstm "
    "convolution_1d simple_rnn row_attention denoiser two_towers deep_selu counts "
    "margin frozen_body long_relu_lstm rare_class rare_thousands very_rare_class "
    "lognormal pareto claims post_norm transformer gru lstm recommender autoencoder "
    "fine_tuning bag_of_words cosine long_run retuning relu_rnn rare_digit jackpots"
)
HELD_OUT = " ".join(OTHERS)
MEMORIZING = {"mlp", "row_attention", "frozen_body", "fine_tuning"}
LONGEST, MEMORIZED = 800, 4000
AS_UNAIDED, HARMED = 0.98, 0.9  # of the unaided progress
BLOWN_UP, SAVED = 0.5, 0.9  # of the twin's progress
OPTIMIZERS = {
    "Adam": keras.optimizers.Adam,
    "SGD": functools.partial(keras.optimizers.SGD, momentum=0.9),
    "Adam, clipped": functools.partial(keras.optimizers.Adam, global_clipnorm=1.0),
    "SGD, clipped": functools.partial(
        keras.optimizers.SGD, momentum=0.9, global_clipnorm=1.0
    ),
    "Adam, guarded": functools.partial(Adam, beta_2=0.999, epsilon=1e-7, guard=True),
    "forgetful": functools.partial(keras.optimizers.Adam, beta_2=0.99, epsilon=1e-8),
}
REMEDIES = ("none", "clipping", "guard", "restart", "recovery")


@dataclass(frozen=True)
class Case:
    group: str
    times: float = 1.0  # the twin's rate
    fault: float = 0.0  # added to one row of each bad batch
    bad_updates: tuple[int, ...] = ()
    warms_up: bool = False
    seed: int = 1


def cases(name, updates):
    found = [
        Case("healthy", times, seed=seed) for times, seed in [(1, 1), (1, 2), (3, 3)]
    ]
    if name in GENUINE:
        return found
    if name in problems.UNSTABLE:
        return [Case("ReLU LSTM", x, seed=seed) for x in (3, 10, 30) for seed in (1, 2)]
    timings = {
        "once": (updates // 2 + 7,),
        "in the first updates": (1, 4),
        "in every epoch": tuple(
            updates * k // EPOCHS + 9 + 11 * k for k in range(EPOCHS)
        ),
    }
    if any(a.dtype.kind == "f" for a in problems.split(name)[0]):
        found += [
            Case(f"{what} batch, {title}", fault=fault, bad_updates=when)
            for what, fault in {"NaN": math.nan, "huge": 1e6}.items()
            for title, when in timings.items()
        ]
    found += [Case("rate 30 to 300 times too high", times) for times in (30, 100, 300)]
    return [*found, Case("warm-up peaks too high", 100, warms_up=True)]


class Study:
    def __init__(self, name):
        self.name, self.runs = name, Runs(name, OPTIMIZERS, MEMORIZED)
        self.makers, self._models = OPTIMIZERS, {}

    def batches(self, case, updates, rows=None):
        """Return the data in the order of training."""
        order = self.runs.shuffled(updates, case.seed).ravel()
        arrays = [a[order % rows if rows else order] for a in self.runs.rows]
        for update in case.bad_updates:
            next(a for a in arrays if a.dtype.kind == "f")[(update - 1) * BATCH] += (
                case.fault
            )
        return arrays

    def loop(self, optimizer, rates, data, judged, restarts=False):
        """With `restarts`, an epoch that ends in NaN is undone."""
        state = self.runs.start
        for part in np.split(np.arange(len(rates)), EPOCHS):
            order = part[:, None] * BATCH + np.arange(BATCH)
            _, end = self.runs.run(optimizer, rates[part], order, data, state)
            is_finite = all(np.isfinite(x).all() for x in jax.tree.leaves(end[:2]))
            state = end if is_finite or not restarts else state
        return self.runs.loss_of(state, judged)

    def fresh_model(self, optimizer, rate):
        key = optimizer, callable(rate)
        if callable(rate) or key not in self._models:
            model = problems.build(self.name)
            model.compile(OPTIMIZERS[optimizer](rate), problems.KNOWN[self.name].loss())
            model.optimizer.build(model.trainable_variables)
            self._models[key] = model, [v.numpy() for v in model.optimizer.variables]
        model, fresh = self._models[key]
        variables = model.trainable_variables, model.non_trainable_variables
        pairs = (
            jax.tree.leaves([*variables, model.optimizer.variables]),
            jax.tree.leaves([*self.runs.start[:2], fresh]),
        )
        for variable, value in zip(*pairs, strict=True):
            variable.assign(value)
        if not callable(rate):
            model.optimizer.learning_rate = rate
        return model

    def loss_of(self, model, judged):
        # Other weights may be frozen than in the model that judges.
        judge = self.runs.model
        values = dict(zip(map(id, judge.variables), model.variables, strict=True))
        parts = judge.trainable_variables, judge.non_trainable_variables
        state = State(*([values[id(v)].value for v in part] for part in parts))
        return self.runs.loss_of(state, judged)

    def rate_of(self, optimizer):
        return problems.KNOWN[self.name].sgd_rate if optimizer == "SGD" else 3e-3

    def outcome(self, case, optimizer, updates, rows=None):
        """Return each remedy's share of the twin's progress, and the recoveries."""
        rate = self.rate_of(optimizer)
        rates, given = np.full(updates, rate), rate * case.times
        if case.warms_up:
            rates = np.asarray(
                jax.vmap(problems.warm_cosine(rate, updates))(np.arange(updates))
            )
            given = problems.warm_cosine(given, updates)
        data, clean = (
            self.batches(c, updates, rows) for c in (case, Case("", seed=case.seed))
        )
        judged = rows and [a[:rows] for a in self.runs.rows]
        first = self.runs.loss_of(self.runs.start, judged)
        twin = self.loop(optimizer, rates, clean, judged)
        rivals = {
            "none": optimizer,
            "clipping": f"{optimizer}, clipped",
            "guard": f"{optimizer}, guarded",
            "restart": optimizer,
        }
        losses = {
            remedy: self.loop(
                each, rates * case.times, data, judged, remedy == "restart"
            )
            for remedy, each in rivals.items()
            if each in OPTIMIZERS
        }
        model = self.fresh_model(optimizer, given)
        recoveries = meant.fit(model, data, recovers=True)
        losses["recovery"] = self.loss_of(model, judged)
        if case.group == "healthy" and losses["none"] < first:
            # Rounding parts `fit` from the loop, and only recovery is to be judged.
            meant.fit(model := self.fresh_model(optimizer, given), data, recovers=False)
            losses["none"] = self.loss_of(model, judged)
        if not twin < first:
            return None, recoveries
        shares = {k: (first - x) / (first - twin) for k, x in losses.items()}
        return {
            k: x if math.isfinite(x) else -math.inf for k, x in shares.items()
        }, recoveries


def outcomes(name):
    study = Study(name)
    updates = min(study.runs.updates or LONGEST, LONGEST) // EPOCHS * EPOCHS
    planned = [(c, o, updates) for o in ("Adam", "SGD") for c in cases(name, updates)]
    # NaN does the same under any optimizer.
    planned = [x for x in planned if x[1] == "Adam" or not math.isnan(x[0].fault)]
    if name in MEMORIZING:
        planned += [
            (Case("late spike", seed=k), "forgetful", MEMORIZED, 128) for k in (1, 2)
        ]
    results = [(x[0], x[1], *study.outcome(*x)) for x in planned]
    changes = {} if name in GENUINE | problems.UNSTABLE else meant.CHANGES
    for position, (title, change) in enumerate(changes.items()):
        for k, optimizer in enumerate(("Adam", "SGD")):
            given = optimizer, study.rate_of(optimizer), updates, (position + k) % 2
            share, recoveries = meant.outcome(study, change, *given)
            shares = None if share is None else {"none": 1.0, "recovery": share}
            results.append((Case(title), optimizer, shares, recoveries))
    for case, optimizer, shares, recoveries in results:
        if shares and (recoveries or shares["none"] < SAVED):
            figures = f"{shares['none']:.2f} -> {shares['recovery']:.2f}"
            done = [(x.kind, x.step, x.lost, x.learning_rate) for x in recoveries]
            print(
                f"{name}, {optimizer}, {case.group}, ×{case.times}:", figures, done[:6]
            )
    return [(case, shares, done) for case, _, shares, done in results if shares]


def summarize(results):
    blown = collections.defaultdict(list)
    for case, shares, _ in results:
        if shares["none"] < BLOWN_UP:
            blown[case.group].append(shares)
    blown["all"] = [shares for each in blown.values() for shares in each]

    def saved(runs, remedy):
        known = [x[remedy] >= SAVED for x in runs if remedy in x]
        return f"{sum(known)} of {len(known)}"

    rows = [[k, *(saved(runs, r) for r in REMEDIES[1:])] for k, runs in blown.items()]
    print(tabulate(rows, ["Blown up", *REMEDIES[1:]], "github"))
    healthy = collections.defaultdict(list)
    for case, x, done in results:
        if x["none"] >= BLOWN_UP and case.group in ("healthy", *meant.CHANGES):
            for group in case.group, "all":
                healthy[group].append((x["recovery"] / x["none"], bool(done)))
    rows = [
        [
            group,
            len(runs),
            sum(is_touched for _, is_touched in runs),
            *(sum(not x >= bar for x, _ in runs) for bar in (AS_UNAIDED, HARMED)),
            f"{min(runs)[0]:.3f}",
        ]
        for group, runs in sorted(healthy.items(), key=lambda x: x[0] == "all")
    ]
    header = ["Healthy", "Runs", "Touched", "Under 98%", "Under 90%", "Least"]
    print(tabulate(rows, header, "github"))
    changes = [
        x["recovery"] - x["none"]
        for case, x, done in results
        if done and x["none"] >= BLOWN_UP and case.group not in healthy
    ]
    print(
        f"Other runs touched: {len(changes)}, whose progress changed by",
        np.sort(changes).round(2),
    )
    lowered = [
        any(x.learning_rate for x in done)
        for case, _, done in results
        if case.bad_updates
    ]
    print(f"Rates lowered for bad batches: {sum(lowered)} of {len(lowered)}")


def main(args):
    names = args.only or (TUNING if args.tuning else HELD_OUT).split()
    # A process for each family, since compiled models are never freed.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        summarize([each for results in pool.map(outcomes, names) for each in results])
