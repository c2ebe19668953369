"""Trains one scenario under the monitor, and keeps what the monitor saw."""

import functools
import tempfile
import warnings

import keras
import numpy as np

import keras_adamtype as ours
from keras_adamtype.terms import resuming
from suite.families import FAMILIES
from suite.recording import recorder
from suite.runs import Run
from suite.scenarios import OPTIMIZERS, Scenario

BATCH = 32
STEPS_PER_EXECUTION = 25
# The samples and the length of a run that memorizes its data.
MEMORIZED_ROWS = 128
MEMORIZING_UPDATES = 5000


class Trainer:
    """One compiled model, which is reset for each run to save compiling.

    `scenario` sets the model's structure. A run may use any scenario that shares it.
    """

    def __init__(self, family: str, optimizer: str, scenario: Scenario, rate: float):
        self.names = family, optimizer
        self.family = FAMILIES[family]
        self.x, self.y = (
            a.astype("float32") if a.dtype.kind == "f" else a
            for a in self.family.data()
        )
        self._structure = scenario
        self._initial_weights = {}
        self.model = model = self._build(0)
        if scenario.schedule:
            rate = scenario.schedule(rate, self.family.updates)
        inner = outer = OPTIMIZERS[optimizer](rate, **scenario.options)
        if scenario.is_loss_scaled:
            outer = keras.optimizers.LossScaleOptimizer(inner, 2.0**127, 200)
        loss = self.family.loss()
        if (factor := scenario.loss_factor) != 1:
            plain, loss = loss, lambda y, output: factor * plain(y, output)
        model.compile(outer, loss, steps_per_execution=STEPS_PER_EXECUTION)
        outer.build(model.trainable_variables)
        self._optimizer = inner
        self._initial_optimizer_state = [v.numpy() for v in outer.variables]

    def _build(self, seed):
        """Return a new model, and remember its initial weights under `seed`."""
        keras.utils.set_random_seed(seed)
        keras.config.set_dtype_policy(self._structure.dtype or "float32")
        x = keras.Input(self.x.shape[1:], dtype=str(self.x.dtype))

        def middle(hidden):
            self._stem = keras.Model(x, hidden)
            return (self._structure.middle or (lambda same: same))(hidden)

        model = keras.Model(x, self.family.build(x, middle))
        keras.config.set_dtype_policy("float32")
        if self.family.pretraining:
            model.get_layer("body").set_weights(pretrained_body(self.names[0]))
            model.get_layer("body").trainable = False
        for variable in model.trainable_variables:
            if self._structure.penalty and len(variable.shape) > 1:
                variable.regularizer = keras.regularizers.L2(self._structure.penalty)
        self._initial_weights[seed] = model.get_weights()
        if seed == 0:
            self.stem = [v.path for v in self._stem.trainable_variables]
        return model

    def train(
        self, name: str, scenario: Scenario, rate: float, seed: int, twin_rate=None
    ):
        """Return the `Run`, or None if the scenario does not fit the family."""
        family, model = self.family, self.model
        batches, bad = self._prepare(scenario, rate, seed, twin_rate)
        if batches is None:
            return None
        recording = self._fit(batches)
        losses = recording.losses[-max(len(batches[0]) // BATCH // 10, 50) :]
        loss = (
            family.score(model, self.x)
            if family.score
            else losses.mean() / scenario.loss_factor
        )
        return Run(
            *self.names,
            name,
            seed,
            rate,
            float(np.nan_to_num(loss, nan=np.inf, posinf=np.inf, neginf=-np.inf)),
            recording,
            self.stem,
            bad,
        )

    def investigate(self, scenario: Scenario, rate: float, seed: int) -> str:
        """Return the kind of the first problem that `investigate` finds, or ""."""
        batches, _ = self._prepare(scenario, rate, seed, rate / scenario.rate)
        with warnings.catch_warnings(action="ignore"):
            found = ours.investigate(self.model, **self._fit_arguments(batches))
        return next((each.kind for each in found if not each.is_hint), "")

    def _prepare(self, scenario, rate, seed, twin_rate):
        """Reset the model and the optimizer for a run.

        Return the samples in the order of training, or None if the scenario does not
        fit the data; and the number of the update whose batch may be spoilt.
        """
        family, model = self.family, self.model
        updates = MEMORIZING_UPDATES if scenario.memorizes else family.updates
        rows = MEMORIZED_ROWS if scenario.memorizes else len(self.x)
        order = np.random.default_rng(seed).integers(rows, size=updates * BATCH)
        batches, bad = (self.x[order], self.y[order]), updates // 5 + 3 + seed
        if scenario.spoil:
            batches = scenario.spoil(*batches, slice((bad - 1) * BATCH, bad * BATCH))
        if batches is None:
            return None, bad
        if seed not in self._initial_weights:
            self._build(seed)
        model.set_weights(self._initial_weights[seed])
        self._reset_optimizer(twin_rate)
        if scenario.kills_gate:
            bias = model.get_layer("gate").bias
            bias.assign(np.full(bias.shape, -30.0))
        if scenario.starts != "fresh":
            self._fit([a[::-1] for a in batches])
            if scenario.starts == "recompiled":
                self._reset_optimizer(rate)
        else:
            self._reset_optimizer(rate)
        return batches, bad

    def _reset_optimizer(self, rate):
        for variable, value in zip(
            self.model.optimizer.variables, self._initial_optimizer_state, strict=True
        ):
            variable.assign(value)
        if rate is not None and not self._structure.schedule:
            self._optimizer.learning_rate = rate

    def _fit(self, batches):
        """Train under a monitor, and return the `Recording`."""
        record, recorded = recorder()
        # The monitor is to meet the reused model as a new process would.
        resuming._PASTS.clear()
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            monitor = ours.ConvergenceMonitor(
                folder, 10**6, verbose=False, checks=[record]
            )
            self.model.fit(**self._fit_arguments(batches), callbacks=[monitor])
        return recorded()

    def _fit_arguments(self, batches):
        data = {"x": batches[0], "y": batches[1], "batch_size": BATCH}
        if self.family.hides_targets:
            data = {"x": ours.cyclic_batches(*batches, BATCH)}
        return data | {"shuffle": False, "verbose": 0}


@functools.cache
def pretrained_body(family: str):
    """Return the weights of a layer that has learnt to tell odd digits from even."""
    x, y = FAMILIES[family].data()
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.layers.Dense(48, "relu"), keras.layers.Dense(1, "sigmoid")]
    )
    model.compile("adam", "binary_crossentropy")
    model.fit(
        x, y % 2, epochs=FAMILIES[family].pretraining * BATCH // len(x) + 1, verbose=0
    )
    return model.get_weights()[:2]
