"""A synthetic run of a million updates and 2,000 variables. It needs no training."""

import dataclasses
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.running import print_table
from keras_adamtype.diagnosis.checks.engine import Engine
from keras_adamtype.diagnosis.facts.journal import Journal, summarize
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import Optimizer, Training
from keras_adamtype.diagnosis.summary import diagnose
from keras_adamtype.records.events import TERMS_RECORD, EventWriter
from keras_adamtype.records.point import KEYS, Point
from keras_adamtype.records.updates import Updates
from keras_adamtype.report.runs import find_runs
from keras_adamtype.terms import charts
from keras_adamtype.terms.history import History
from keras_adamtype.terms.layer_charts import LayerFigures, add_layers
from keras_adamtype.terms.log import layer_chart_interval
from keras_adamtype.terms.means import RunningMeans
from keras_adamtype.terms.shares import LayerShares
from keras_adamtype.terms.stepsizes import Spread, Spreads

VARIABLES, PERIOD, MEASURED = 2000, 100, (10**4, 10**5, 10**6)
NAMES = [f"layer_{i}/kernel" for i in range(VARIABLES)]


def some_updates() -> Updates:
    def noise(size, *shape):
        return np.random.default_rng(0).uniform(size / 2, size, shape).astype("float32")

    by_update = [noise(size, PERIOD) for size in (1e-3, 0.1)]
    by_variable = [noise(size, PERIOD, VARIABLES) for size in (1, 1e-3)]
    sampled = [noise(size, VARIABLES, 128) for size in (1, 100, 100, 100, 1, 0.5)]
    return Updates(0, *by_update, *by_variable, *sampled)


def main(seconds: float) -> None:
    ones, updates = np.ones(VARIABLES), some_updates()
    optimizer = Optimizer(NAMES, 4096 * ones, ones > 0, ones < 0)
    journal, history, tally = Journal(0), History(), RunningMeans()
    tags = dict(zip(NAMES, NAMES, strict=True))
    window, rows = summarize(updates, optimizer.sizes), []
    spread = Spread(4096, 0.5, 1.0, 0, updates.weight[0], 1.0, 1e-3)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writer = EventWriter(folder)
        for point, step in enumerate(range(PERIOD, MEASURED[-1] + 1, PERIOD)):
            terms = dict.fromkeys(KEYS, step)
            is_charted = point % layer_chart_interval(VARIABLES) == 0
            layers = dict.fromkeys(NAMES, terms)
            if step in MEASURED:
                start = time.perf_counter()
                journal.add(
                    dataclasses.replace(updates, start=step - PERIOD), optimizer.sizes
                )
                Engine().examine([], training=Training(journal, optimizer, Setup()))
                history.add(terms, layers)
                diagnose(history.points)
                rows.append([f"{step:,}", f"{1e3 * (time.perf_counter() - start):.0f}"])
                rows[-1] += [len(journal.windows), len(history.points)]
            else:
                journal.add_window(dataclasses.replace(window, start=step - PERIOD))
                history.add(terms, layers)
            logged, before = (
                Point(step, "Adam", terms),
                dict.fromkeys(KEYS, step - PERIOD),
            )
            charts.add_point(writer, charts.Figures(logged, terms, before))
            writer.record(TERMS_RECORD, dataclasses.asdict(logged))
            writer.commit(step)
            if is_charted:
                tally.add(updates, optimizer.sizes)
                spreads = Spreads.fromkeys(NAMES, spread)
                means = tally.take("layers")
                shares = LayerShares.of(history, None, tags)
                figures = LayerFigures(tags, means, spreads, layers, {}, shares, 0.0)
                add_layers(writer, figures)
                writer.commit(step)
            if step in MEASURED:
                start = time.perf_counter()
                (run,) = find_runs(folder, print)
                assert run.step == step
                rows[-1].append(f"{time.perf_counter() - start:.1f}")
                size = sum(path.stat().st_size for path in folder.iterdir())
                rows[-1].append(f"{size / 1e6:.0f}")
        writer.close()
    header = ["updates", "ms to judge", "windows", "points", "report, s", "log, MB"]
    each = len(pickle.dumps(window)) / 1e6
    print_table(f"2,000 variables; a window takes {each:.2f} MB", header, rows)
