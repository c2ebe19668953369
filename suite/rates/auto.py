"""Print the test loss of `AMSGrad("auto")`, over Keras' default's and a tuned run's."""

import functools
import json
import warnings
from pathlib import Path

import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype import SOAP, AMSGrad
from suite.rates import everyday, misleading, problems
from suite.rates.scheduled import with_warm_up_and_decay
from suite.reports.healthy import HEALTHY
from suite.training import BATCH
from suite.workers import in_processes

SEEDS, PEAKS = (0, 1, 2), (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
CLOSE, BEHIND, MANY_EPOCHS = 1.15, 1.05, 10
_ONE_PASS = (
    *("mlp", "gru", "transformer", "large_targets", "bag_of_words", "simple_rnn"),
    *("deep_relu", "wide_regression", "raw_table", "linear", "tiny_targets", "prices"),
    *("large_inputs", "small_inputs", "post_norm", "deep_layer_norm", "two_towers"),
)
TUNING = everyday.TUNING | {name: problems.KNOWN[name] for name in _ONE_PASS}
FAMILIES = TUNING | everyday.HELD_OUT | misleading.FAMILIES
# The rivals' losses, by family. Delete a file if its family or Keras has changed.
RIVALS = Path(".suite/rivals")


def _as_32_bits(arrays):
    return tuple(
        a.astype("float32" if a.dtype.kind == "f" else "int32") for a in arrays
    )


@functools.cache
def split(name, seed):
    """Return the rows to train on, in whole batches, to validate on, and to test on."""
    family = FAMILIES[name]
    if name in misleading.FAMILIES:
        return [*map(_as_32_bits, family.split(seed))]
    x, y = _as_32_bits(family.data())
    rows = np.random.default_rng(seed).permutation(len(x))
    tested, validated = min(len(x) // 4, 2000), min(round(0.15 * len(x)), 1000)
    test, validation, train = np.split(rows, [tested, tested + validated])
    train = train[: len(train) // BATCH * BATCH][: family.updates * BATCH or None]
    return [(x[each], y[each]) for each in (train, validation, test)]


def epochs_of(name):
    family, rows = FAMILIES[name], len(split(name, 0)[0][0])
    return family.epochs or round(family.updates * BATCH / rows)


def build(name, seed):
    x = split(name, seed)[0][0]
    keras.utils.set_random_seed(seed)
    inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
    return keras.Model(inputs, FAMILIES[name].build(inputs, lambda same: same))


def uses_of(name):
    if name in misleading.FAMILIES:
        return "validated", "stopped"
    is_long = epochs_of(name) >= MANY_EPOCHS
    return ("plain", "validated", "stopped") if is_long else ("plain",)


class Runs:
    """One compiled model, which starts afresh for each run."""

    def __init__(self, name, optimizer):
        self._name, self.model = name, build(name, 0)
        steps = len(split(name, 0)[0][0]) // BATCH
        self.model.compile(optimizer, FAMILIES[name].loss(), steps_per_execution=steps)
        optimizer.build(self.model.trainable_variables)
        self._fresh = [v.numpy() for v in optimizer.variables]
        self._starts = [build(name, seed).get_weights() for seed in SEEDS]

    def loss(self, use, first_rate=None):
        return float(np.mean([self._loss(use, first_rate, seed) for seed in SEEDS]))

    def _loss(self, use, first_rate, seed):
        model, (train, validation, test) = self.model, split(self._name, seed)
        model.set_weights(self._starts[seed])
        for variable, value in zip(model.optimizer.variables, self._fresh, strict=True):
            variable.assign(value)
        if first_rate:
            model.optimizer.learning_rate = first_rate
        keras.utils.set_random_seed(seed)
        stopper = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(train)
        model.fit(
            x,
            y,
            sample_weight=sample_weight,
            batch_size=BATCH,
            epochs=epochs_of(self._name),
            validation_data=None if use == "plain" else validation,
            validation_batch_size=len(validation[0]),
            callbacks=[stopper] * (use == "stopped"),
            verbose=0,
        )
        loss = model.evaluate(*test, batch_size=len(test[0]), verbose=0)
        return np.nan_to_num(loss, nan=np.inf)


def rivals(name):
    """Return, for each use, the loss under Keras' default and the best tuned loss."""
    path = RIVALS / f"{name}.json"
    if path.exists():
        return json.loads(path.read_text())
    updates = epochs_of(name) * len(split(name, 0)[0][0]) // BATCH
    scheduled = with_warm_up_and_decay(keras.optimizers.Adam, updates)
    default, tuned = Runs(name, keras.optimizers.Adam()), Runs(name, scheduled)

    @functools.cache
    def losses(use):
        usual = default.loss(use)
        return usual, min(usual, *(tuned.loss(use, peak) for peak in PEAKS))

    # Validation alone changes nothing for them.
    found = {x: losses("plain" if x == "validated" else x) for x in uses_of(name)}
    RIVALS.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(found))
    return found


def automatic_optimizer(name, rule=AMSGrad):
    is_misleading = name in misleading.FAMILIES
    return (FAMILIES[name].rule if is_misleading else rule)("auto")


def judge(name, rule=AMSGrad):
    """Return, for each use, the losses of "auto", the default and the tuned run."""
    auto, rows = Runs(name, automatic_optimizer(name, rule)), {}
    with warnings.catch_warnings(action="ignore"):
        for use, (usual, best) in rivals(name).items():
            ours = auto.loss(use)
            rows[name, use] = ours, usual, best
            print(f"{name}, {use}: {ours / usual:.2f} {ours / best:.2f}", flush=True)
    return rows


def _of_a_program(build, rule):
    """Return its last loss over that under Keras' default: on validation, if any."""
    found = []
    for make in functools.partial(rule, "auto"), keras.optimizers.Adam:
        keras.utils.set_random_seed(0)
        if not (program := build()):
            return None
        program.model.optimizer = make()
        with warnings.catch_warnings(action="ignore"):
            logs = program.model.fit(**program.arguments, verbose=0).history
        found.append(logs.get("val_loss", logs["loss"])[-1])
    print(f"{build.__name__}: {found[0]:.3g} against {found[1]:.3g}", flush=True)
    return 1 + (found[0] - found[1]) / abs(found[1])


def main(args):
    rule = SOAP if args.soap else AMSGrad
    if args.healthy:
        of_a_program = functools.partial(_of_a_program, rule=rule)
        ratios = np.array([*filter(None, in_processes(of_a_program, HEALTHY, args))])
        within = f"{sum(ratios <= BEHIND)} of {len(ratios)} within {BEHIND}"
        print(f"{within}; median {np.median(ratios):.2f}, worst {ratios.max():.2f}")
        return
    names = args.only or (
        TUNING if args.tuning else everyday.HELD_OUT | misleading.FAMILIES
    )
    if args.soap:
        names = [name for name in names if name not in misleading.FAMILIES]
    judge_rule = functools.partial(judge, rule=rule)
    print("The loss over that of Keras' default, and over the yardstick")
    judged = in_processes(judge_rule, names, args)
    runs = {key: losses for rows in judged for key, losses in rows.items()}
    groups = {}
    for name, use in runs:
        if name in misleading.FAMILIES:
            titles = [f"misleading, {use}"]
        else:
            titles = ["everyday", use if len(uses_of(name)) > 1 else "few passes"]
        for title in titles:
            groups.setdefault(title, []).append((name, use))
    rows = []
    for group, keys in groups.items():
        ours, usual, best = np.transpose([runs[key] for key in keys])
        counts = sum(ours <= BEHIND * usual), sum(ours <= CLOSE * best)
        ratios = np.max(ours / usual), np.median(ours / best), np.median(usual / best)
        rows.append([group, len(keys), *counts, *ratios])
    header = ["", "Runs", f"Within {BEHIND} of the default", f"Within {CLOSE} of tuned"]
    header += ["Worst over the default", "Median over tuned", "The default's median"]
    print(tabulate(rows, header, "github", floatfmt=".2f"))
