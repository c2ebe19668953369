"""Trains on four JAX host devices, and checks the result against one device."""

import logging
import sys
import tempfile

import jax
import keras
import numpy as np
import pytest

from keras_adamtype import ConvergenceMonitor, preflight
from keras_adamtype.backend.active import ops
from keras_adamtype.papers.probe_set import Gradients, ProbeSet
from tests import helpers as h
from tests.logs import Logs

distribution = keras.distribution
TAGS = [
    "2 Update over weight/net/hidden/kernel",
    "effective_stepsize/median",
    "layer_stepsize_max/net/hidden/kernel",
]


def train(rule, strategy):
    distribution.set_distribution(strategy)
    if rule == "keras":
        optimizer = keras.optimizers.Adam(0.05)
    elif rule == "auto":
        optimizer = h.auto()
    else:
        optimizer = h.make(rule, False, global_clipnorm=0.5, guard=rule == "Adam")
    model = h.small_model(optimizer)
    with tempfile.TemporaryDirectory() as folder:
        h.fit(model, monitor := ConvergenceMonitor(folder, 3, verbose=False))
        logged = [Logs(folder).last(tag) for tag in TAGS]
    terms = monitor.history[-1].values()
    return model, [*h.flat(model.weights), *terms, *logged]


def assert_only_samples_leave_their_shards(model):
    kernel = model.weights[0].value
    sample = jax.jit(lambda x: ops.take(x, np.array([1, 7]))).lower(kernel).compile()
    assert "all-gather" not in sample.as_text()
    seen, gradients = [], Gradients(model)
    gradient = gradients.gradient
    gradients.gradient = lambda w, x: seen.append(w[0].sharding) or gradient(w, x)
    before = [2 * w for w in gradients.weights()]
    assert ProbeSet(h.regression_data(), 32, 32, 4).measure(gradients, before, 1)
    assert all(each.is_equivalent_to(kernel.sharding, 2) for each in seen)


def assert_no_device_gets_more_rows_than_in_training():
    class Subclassed(keras.Model):
        rows = set()  # noqa: RUF012 - on the class, which copies share

        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            def note(sharding):
                self.rows.add(sharding.shard_shape(x.shape)[0])

            jax.debug.inspect_array_sharding(x := 2 * x, callback=note)
            return self.dense(x)

    distribution.set_distribution(distribution.DataParallel())
    model = Subclassed()
    model.compile("adam", "mse")
    with tempfile.TemporaryDirectory() as folder:
        h.fit(model, ConvergenceMonitor(folder, verbose=False), batch_size=16)
    assert Subclassed.rows == {4}


def assert_preflight_compiles_its_pass_once():
    distribution.set_distribution(distribution.DataParallel())
    model, messages = h.small_model("adam"), []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("jax").addHandler(handler)
    with jax.log_compiles():
        preflight(model, *h.regression_data(), batch_size=16)
    compiled = [x for x in messages if x.startswith("Compiling") and "a_copy" in x]
    assert len(compiled) == 1, compiled


assert_no_device_gets_more_rows_than_in_training()
assert_preflight_compiles_its_pass_once()
mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
layouts = distribution.LayoutMap(mesh)
layouts[".*hidden/kernel"] = (None, "model")
for rule in sys.argv[1:]:
    _, expected = train(rule, None)
    for strategy in (
        distribution.DataParallel(),
        distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"),
    ):
        model, result = train(rule, strategy)
        assert result == pytest.approx(expected, rel=1e-4, abs=2e-6)
    state = [v for v in model.optimizer.variables if "hidden_kernel" in v.name]
    shapes = {v.value.addressable_shards[0].data.shape for v in state}
    assert_only_samples_leave_their_shards(model)
    print(rule, len(state), sorted(shapes))
