"""Builds and compiles a program's model."""

import keras
import numpy as np
from keras import layers

import keras_adamtype
from suite.generated import choices, parts
from suite.generated.data import VOCABULARY
from suite.generated.forms import BATCH
from suite.generated.own_step import OwnTrainStep

RATE = 0.01
_WIDTH = 4


class Subclassed(keras.Model):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def call(self, inputs, training=None):
        for layer in self.stack:
            inputs = layer(inputs)
        return inputs


class Join(layers.Layer):
    def call(self, inputs):
        return keras.ops.concatenate([inputs["first"], inputs["rest"]], axis=-1)


class OwnStep(OwnTrainStep):
    def error(self, y, guess):
        return self.loss(y, guess)

    def log(self, loss):
        self.metrics[0].update_state(loss)
        return {"loss": self.metrics[0].result()}


def _traced_call():
    import tensorflow as tf

    class TracedCall:
        @tf.function
        def call(self, inputs, training=None):
            return super().call(inputs, training=training)

    return TracedCall


def _traced_step():
    import tensorflow as tf

    class TracedStep:
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    return TracedStep


class PreparingFit:
    """Changes the targets, if it gets them, before Keras' `fit` does."""

    def fit(self, x=None, y=None, **arguments):
        self.fits += 1
        return super().fit(x, y[::-1] if type(y) is np.ndarray else y, **arguments)


class PretrainingFit:
    """First trains the last layer as a model of its own."""

    def fit(self, *args, **kwargs):
        self.fits += 1
        part = keras.Sequential([keras.Input((_WIDTH,)), self.get_layer("head")])
        part.compile("sgd", "mse")
        part.fit(np.eye(_WIDTH), np.ones((_WIDTH, 2)), shuffle=False, verbose=0)
        return super().fit(*args, **kwargs)


class Scaler:
    mean = 0.0

    def fit(self, x):
        self.mean = x.mean(0)


class LoopingFit:
    """Fits a scaler, and then trains in a loop of its own."""

    def fit(self, x, y, **_):
        self.fits += 1
        self.scaler.fit(x)
        history = keras.callbacks.History()
        history.history["loss"] = [
            self.train_on_batch(x[i : i + BATCH] - self.scaler.mean, y[i : i + BATCH])
            for i in range(0, len(x), BATCH)
        ]
        return history


_MIXINS = {
    "own_step": lambda: OwnStep,
    "traced_call": _traced_call,
    "traced_step": _traced_step,
    "preparing_fit": lambda: PreparingFit,
    "pretraining_fit": lambda: PretrainingFit,
    "looping_fit": lambda: LoopingFit,
}


def build(chosen, sample):
    """Return the model, uncompiled. `sample` is a batch of its inputs."""
    stack = [
        *_front(chosen["inputs"]),
        layers.Dense(_WIDTH, "tanh", name="hidden"),
        *_middle(chosen["layer"]),
        layers.Dense(2, name="head", dtype="float32"),
    ]
    mixins = [_MIXINS[x]() for x in (chosen["fit"], chosen["step"]) if x in _MIXINS]

    def with_mixins(base):
        return type("Generated", (*mixins, base), {}) if mixins else base

    inputs = _inputs(chosen)
    if chosen["structure"] == "sequential":
        model = with_mixins(keras.Sequential)([inputs, *stack])
    elif chosen["structure"] == "unbuilt":
        model = with_mixins(keras.Sequential)(stack)
    elif chosen["structure"] == "functional":
        outputs = inputs
        for layer in stack:
            outputs = layer(outputs)
        model = with_mixins(keras.Model)(inputs, outputs)
    else:
        model = with_mixins(Subclassed)(stack)
        model(sample)
    if chosen["fit"] != "keras_fit":
        model.fits, model.scaler = 0, Scaler()
    if chosen["layer"] == "lora":
        model.get_layer("hidden").enable_lora(2)
    return model


def _inputs(chosen):
    size = BATCH if chosen["layer"] == "stateful_rnn" else None
    if chosen["inputs"] == "rows":
        return keras.Input((3,), size)
    if chosen["inputs"] == "dicts":
        widths = {"first": 1, "rest": 2}
        return {name: keras.Input((n,), size, name=name) for name, n in widths.items()}
    return keras.Input((None,), size, "int32", ragged=chosen["inputs"] == "ragged")


def _front(inputs):
    """Return the layers that turn these inputs into rows of numbers."""
    if inputs == "rows":
        return []
    if inputs == "dicts":
        return [Join()]
    padding = [parts.Padding()] if inputs == "ragged" else []
    embedding = layers.Embedding(VOCABULARY, 3, mask_zero=True)
    return [*padding, embedding, layers.GlobalAveragePooling1D()]


def _middle(option):
    if option in choices.PYTHON_STATE:
        return [parts.PythonCounter(option.removesuffix("_counter"))]
    if option in choices.NOISE:
        return [parts.Noise(option.removesuffix("_noise"))]
    if option == "stateful_rnn":
        rnn = layers.SimpleRNN(_WIDTH, stateful=True, unroll=True)
        return [layers.Reshape((2, 2)), rnn]
    makers = {
        "batch_norm": layers.BatchNormalization,
        "dropout": lambda: layers.Dropout(0.2),
        "penalty": lambda: layers.ActivityRegularization(l2=0.01),
        "torch_module": parts.torch_module,
        "variable_counter": parts.VariableCounter,
    }
    return [makers[option]()] if option in makers else []


def compile_model(model, chosen):
    """Compile with a new optimizer and a new loss."""
    if chosen["target"] == "classes":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    else:
        loss = keras.losses.MeanSquaredError()
    if chosen["loss"] != "keras_loss":
        loss = parts.StatefulLoss(loss.call, chosen["loss"])
    metric = "accuracy" if chosen["target"] == "classes" else "mae"
    model.compile(
        _optimizer(chosen),
        loss,
        metrics=None if chosen["step"] == "own_step" else [metric],
        run_eagerly=chosen["execution"] == "eager",
        jit_compile=True if chosen["execution"] == "xla" else "auto",
        steps_per_execution=2 if chosen["steps"] == "steps_per_execution" else 1,
    )


def _optimizer(chosen):
    period = 2 if chosen["accumulation"] == "accumulation" else None
    schedule = keras.optimizers.schedules.CosineDecay(RATE, 40)
    kind, rate, others = {
        "amsgrad": (keras_adamtype.AMSGrad, RATE, {}),
        "adamw_schedule": (keras_adamtype.AdamW, schedule, {"global_clipnorm": 1.0}),
        "auto": (keras_adamtype.AMSGrad, "auto", {}),
        "guard": (keras_adamtype.Adam, RATE, {"guard": True}),
        "adam": (keras.optimizers.Adam, RATE, {}),
        "sgd": (keras.optimizers.SGD, RATE, {"momentum": 0.9}),
    }[chosen["optimizer"]]
    return kind(rate, gradient_accumulation_steps=period, **others)
