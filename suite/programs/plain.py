"""Programs on Keras' own step. Each returns its model, and the arguments of `fit`."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

from suite import data

SPARSE = keras.losses.SparseCategoricalCrossentropy
SAMPLE = Path(__file__).parents[2] / "examples/mnist_sample.npz"


def digits():
    """Return 3,200 of them at 14×14, from 0 to 1, and their labels."""
    with np.load(SAMPLE) as sample:
        x, y = sample["x_train"][:3200], sample["y_train"][:3200]
    return np.float32(x[:, ::2, ::2, None] / 255), y.astype("int32")


def augmented_convnet(optimizer):
    augment, (x, y) = layers.RandomTranslation(0.05, 0.05), digits()
    rows = tf.data.Dataset.from_tensor_slices((x[400:], y[400:])).shuffle(2800)
    batches = rows.batch(32).map(lambda x, y: (augment(x), y)).prefetch(2)
    stack = [layers.Conv2D(8, 3, activation="relu"), layers.Flatten()]
    model = keras.Sequential([*stack, layers.Dropout(0.3), layers.Dense(10, "softmax")])
    model.compile(optimizer(), SPARSE(), metrics=["accuracy"])
    return model, {"x": batches, "validation_data": (x[:400], y[:400]), "epochs": 4}


def sentences():
    random, y = np.random.default_rng(0), np.arange(1600) % 2
    words = [["dull", "slow", "weak"], ["warm", "sharp", "fine"]]
    filler = ["the", "film", "was", "quite", "and", "plot"]
    rows = ([*random.choice(filler, 6), random.choice(words[k])] for k in y)
    return np.array([" ".join(random.permutation(row)) for row in rows], object), y


def text_from_strings(optimizer):
    (x, y), vectorize = sentences(), layers.TextVectorization(output_sequence_length=8)
    vectorize.adapt(x)
    stack = [layers.Embedding(20, 8), layers.Bidirectional(layers.LSTM(8))]
    model = keras.Sequential([vectorize, *stack, layers.Dense(1, "sigmoid")])
    model.compile(optimizer(), "binary_crossentropy")
    return model, {"x": x, "y": y, "validation_split": 0.2, "epochs": 4}


def table_with_rare_class(optimizer):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 3)) * 20 + 50)
    y = 1 * (frame[0] + frame[1] > 135)
    inputs = {f"c{k}": keras.Input((1,), name=f"c{k}") for k in frame}
    scaled = layers.Normalization(mean=50, variance=400)(
        layers.concatenate([*inputs.values()])
    )
    hidden = layers.Dense(16, "relu")(scaled)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
    model.compile(optimizer(), "binary_crossentropy", metrics=[keras.metrics.AUC()])
    x = {f"c{k}": frame[k] for k in frame}
    return model, {"x": x, "y": y, "class_weight": {0: 1.0, 1: 5.0}, "epochs": 4}


def stateful_forecast(optimizer):
    wave = np.float32(np.sin(np.arange(8 * 801) / 5)).reshape(8, -1, 1)
    x, y = (
        np.concatenate(np.split(part, 100, 1)) for part in (wave[:, :-1], wave[:, 1:])
    )
    lstm = layers.LSTM(8, stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input((8, 1), 8), lstm, layers.Dense(1)])
    model.compile(optimizer(), "mse")
    return model, {"x": x, "y": y, "batch_size": 8, "shuffle": False, "epochs": 3}


class Masks(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.x = digits()[0]

    def __len__(self):
        return 100

    def __getitem__(self, i):
        x = self.x[32 * i :][:32]
        return x + np.float32(np.random.normal(0, 0.2, x.shape)), np.uint8(x > 0.5)


def segmentation(optimizer):
    image, same = keras.Input((14, 14, 1)), {"padding": "same", "activation": "relu"}
    near = layers.Conv2D(4, 3, **same)(image)
    far = layers.UpSampling2D()(layers.Conv2D(8, 3, 2, **same)(near))
    model = keras.Model(image, layers.Conv2D(2, 1)(layers.concatenate([near, far])))
    model.compile(optimizer(), SPARSE(from_logits=True))
    return model, {"x": Masks(), "epochs": 3}


def language_model_with_lora(optimizer):
    (x, y), size = data.text(4), len(data.ALPHABET)
    ids = keras.Input(x.shape[1:], dtype="int32")
    hidden = layers.Embedding(size, 32, keras.initializers.RandomNormal(0, 1))(ids)
    hidden += layers.MultiHeadAttention(2, 8)(hidden, hidden, use_causal_mask=True)
    model = keras.Model(ids, (last := layers.Dense(size))(hidden))
    last.enable_lora(8)
    model.compile(optimizer(), SPARSE(from_logits=True))
    return model, {"x": x[:3200], "y": y[:3200], "epochs": 4}


def keras_hub_task(optimizer):
    import keras_hub

    x, y = digits()
    backbone = keras_hub.models.VGGBackbone([1, 1], [8, 16], (28, 28, 3))
    converter = keras_hub.layers.VGGImageConverter(image_size=(28, 28), scale=1 / 255)
    model = keras_hub.models.VGGImageClassifier(
        backbone,
        num_classes=10,
        preprocessor=keras_hub.models.VGGImageClassifierPreprocessor(converter),
        pooling_hidden_dim=32,
    )
    model.compile(optimizer(), SPARSE(from_logits=True), metrics=None)
    return model, {"x": 255 * x.repeat(3, -1), "y": y, "batch_size": 32, "epochs": 4}


PROGRAMS = {
    each.__name__: each
    for each in (
        augmented_convnet,
        text_from_strings,
        table_with_rare_class,
        stateful_forecast,
        segmentation,
        language_model_with_lora,
        keras_hub_task,
    )
}
