"""One of two TensorFlow workers. Prints its weights and terms for every rule."""

import json
import sys
from pathlib import Path

import tensorflow as tf

# Must come before any other use of TensorFlow.
strategy = tf.distribute.MultiWorkerMirroredStrategy()

from keras_adamtype import ConvergenceMonitor  # noqa: E402
from tests import helpers as h  # noqa: E402


def train(rule):
    with strategy.scope():
        weights = h.variables()
        optimizer = h.make(rule, track_terms=False, global_clipnorm=2.0)
        optimizer.build(weights)
    share = [1.25, -0.25][strategy.cluster_resolver.task_id]

    @tf.function
    def step(gradient):
        strategy.run(lambda: optimizer.apply([share * g for g in gradient], weights))

    with ConvergenceMonitor(Path(sys.argv[1], rule), 2, optimizer=optimizer) as monitor:
        for gradient in h.gradients(4):
            step(h.tensors(gradient))
            monitor.step()
    return h.flat(weights).tolist(), optimizer.terms()


print(json.dumps({rule: train(rule) for rule in h.RULES}))
