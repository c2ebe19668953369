"""Trains each family under a `TermsLogger`, and holds its forecast to a real decay."""

import dataclasses
import tempfile

import keras
import numpy as np
from tabulate import tabulate

from keras_adamtype import TermsLogger
from keras_adamtype.terms.tags import tag_names
from suite.outlook.branches import Branches, shuffled_batches
from suite.outlook.families import FAMILIES, HELD_OUT, OPTIMIZERS, TUNING
from suite.workers import in_processes


@dataclasses.dataclass(frozen=True)
class Result:
    """One run's forecast, and what its branches showed.

    Attributes:
        rank: That of the noisiest variable, from 1, by the gain of its own decay.
    """

    family: str
    setting: str
    loss: float
    forecast: float
    gain: float
    rank: int | None

    @property
    def is_within_two(self):
        return self.forecast / 2 <= self.gain <= 2 * self.forecast

    @property
    def is_false_promise(self):
        return self.forecast > 0.05 * self.loss and self.gain < self.forecast / 5


def _train(family, setting, x, y):
    """Return a model after `fit`, and its outlook."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
    model = keras.Model(inputs, family.build(inputs))
    model.compile(OPTIMIZERS[setting.optimizer](setting.rate), family.loss())
    order = shuffled_batches(len(x), setting.batch_size, setting.updates, seed=9)
    batches = ((x[rows], y[rows]) for rows in order)
    with tempfile.TemporaryDirectory() as folder:
        logger = TermsLogger(folder, verbose=False)
        options = {"steps_per_epoch": setting.updates, "shuffle": False, "verbose": 0}
        model.fit(batches, callbacks=[logger], **options)
    return model, logger.outlook


def _rank_of_the_noisiest(model, outlook, branches):
    paths = [variable.path for variable in model.trainable_variables]
    layers = [layer.name for layer in model._flatten_layers()]
    noisiest = [*tag_names(paths, layers).values()].index(next(iter(outlook.layers)))
    return np.argsort(branches.losses_after_each_decay()).tolist().index(noisiest) + 1


def _judge_family(name):
    family, results = FAMILIES[name], []
    x, y = (a.astype("float32") if a.dtype.kind == "f" else a for a in family.load())
    for setting in family.settings:
        model, outlook = _train(family, setting, x, y)
        branches = Branches(model, x, y, setting.batch_size, setting.updates)
        loss, gain = branches.gain_of_a_decay()
        rank = None
        if outlook and family.ranks_variables:
            rank = _rank_of_the_noisiest(model, outlook, branches)
        forecast = outlook.noise if outlook else np.nan
        results.append(Result(name, str(setting), loss, forecast, gain, rank))
    return results


def main(args):
    names = args.only or [*(TUNING if args.tuning else HELD_OUT)]
    results = [x for each in in_processes(_judge_family, names, args) for x in each]
    rows = [[*dataclasses.astuple(x), x.gain / x.forecast] for x in results]
    header = ["Family", "Setting", "Loss", "Forecast", "Gain", "Rank", "Gain/forecast"]
    print(tabulate(rows, header, "github", floatfmt=".3g"))
    ratios = [x.gain / x.forecast for x in results if x.gain > 0 < x.forecast]
    ranks = [x.rank for x in results if x.rank]
    print(
        f"\n{sum(x.is_within_two for x in results)} of {len(results)} forecasts are "
        "within a factor of two of the gain. The gain's geometric mean is "
        f"{np.exp(np.mean(np.log(ratios))):.2f} of the forecast.\n"
        f"{sum(x.is_false_promise for x in results)} promise over 5% of the loss where "
        "the gain is under a fifth of that.\n"
        f"In {sum(rank <= 2 for rank in ranks)} of {len(ranks)} runs, the noisiest "
        "variable is among the two whose own decay gains most."
    )
