import keras
import numpy as np
import tensorflow as tf

from benchmarks.shapes import EMBEDDING_IDS, arrays

wait = tf.test.experimental.sync_devices


def wait_for(model):
    wait()


def _variables(shapes, seed):
    # Variables, so that no graph folds the gradients as constants.
    return [tf.Variable(x) for x in arrays(shapes, seed)]


def update(optimizer, shapes, eager=False):
    weights = [keras.Variable(x) for x in arrays(shapes, 0)]
    gradients = _variables(shapes, 1)
    optimizer.build(weights)

    def step():
        optimizer.apply([g.value() for g in gradients], weights)

    return step if eager else tf.function(step)


def sparse_update(optimizer, shapes):
    ((rows, width),) = shapes
    weights = [keras.Variable(x) for x in arrays(shapes, 0)]
    (values,) = _variables([(EMBEDDING_IDS, width)], 1)
    ids = tf.Variable(np.random.default_rng(0).integers(rows, size=EMBEDDING_IDS))
    optimizer.build(weights)

    @tf.function
    def step():
        shape = tf.constant([rows, width])
        optimizer.apply([tf.IndexedSlices(values.value(), ids.value(), shape)], weights)

    return step


def fused_op(shapes):
    weights, gradients = _variables(shapes, 0), _variables(shapes, 1)
    slots = [
        {name: tf.Variable(tf.zeros(shape)) for name in ("m", "v", "vhat")}
        for shape in shapes
    ]
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-8}

    @tf.function
    def step():
        for x, g, state in zip(weights, gradients, slots, strict=True):
            tf.raw_ops.ResourceApplyAdamWithAmsgrad(
                var=x.handle,
                grad=g.value(),
                beta1_power=0.0,
                beta2_power=0.0,
                **{name: variable.handle for name, variable in state.items()},
                **settings,
            )

    return step


PEERS = {"fused op": fused_op}


def stream(shapes):
    pairs = list(zip(_variables(shapes, 0), _variables(shapes, 1), strict=True))

    @tf.function
    def step():
        for x, y in pairs:
            x.assign_add(y, read_value=False)

    return step


def gpu_peak():
    if tf.config.list_physical_devices("GPU"):
        return tf.config.experimental.get_memory_info("GPU:0")["peak"]
    return None


def lookups(optimizer, shapes):
    """Return a step compiled by XLA, as on a GPU, over 32 rows of 512 ids."""
    (table,) = weights = [keras.Variable(x) for x in arrays(shapes, 0)]
    ids = tf.Variable(np.random.default_rng(0).integers(shapes[0][0], size=(32, 512)))
    optimizer.build(weights)

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.gather(table.value, ids)))
        optimizer.apply(tape.gradient(loss, [table.value]), weights)

    return step
