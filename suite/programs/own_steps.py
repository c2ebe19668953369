"""Programs with a `train_step` of their own, on TensorFlow."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from suite.programs.plain import digits

PIXELS = 14 * 14


def mlp(inputs, outputs, activation=None):
    stack = [layers.Dense(64, "relu"), layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input((inputs,)), *stack])


def flat_digits():
    x, y = digits()
    return x.reshape(-1, PIXELS), y


class Tracked(keras.Model):
    """Logs the means of the losses that `losses_of` names, and descends the first."""

    def __init__(self, *names):
        super().__init__()
        self.means = [keras.metrics.Mean(name=name) for name in names]
        self.seeds = keras.random.SeedGenerator(0)

    @property
    def metrics(self):
        return self.means

    def log(self, losses):
        for mean, loss in zip(self.means, losses, strict=True):
            mean.update_state(loss)
        return {mean.name: mean.result() for mean in self.means}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            losses = self.losses_of(data)
        weights = self.trainable_weights
        self.optimizer.apply(tape.gradient(losses[0], weights), weights)
        return self.log(losses)

    def noise(self, like):
        return keras.random.normal(ops.shape(like), seed=self.seeds)


class VAE(Tracked):
    def __init__(self):
        super().__init__("total_loss", "reconstruction_loss", "kl_loss")
        self.encoder, self.decoder = mlp(PIXELS, 8), mlp(4, PIXELS, "sigmoid")

    def losses_of(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, -1)
        drawn = self.decoder(mean + ops.exp(log_variance / 2) * self.noise(mean))
        miss = PIXELS * ops.mean(keras.losses.binary_crossentropy(x, drawn))
        kl = 2 * ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1)
        return miss + kl, miss, kl


class Diffusion(Tracked):
    """Its frozen copy of the network is a moving average."""

    def __init__(self):
        super().__init__("n_loss", "i_loss")
        self.network, self.average = mlp(PIXELS, PIXELS), mlp(PIXELS, PIXELS)
        self.average.trainable = False

    def losses_of(self, x):
        noise = self.noise(x)
        guess = self.network(0.8 * x + 0.6 * noise)
        for old, new in zip(self.average.weights, self.network.weights, strict=True):
            old.assign(0.99 * old + 0.01 * new)
        return ops.mean((guess - noise) ** 2), 0.75 * ops.mean(ops.abs(guess - noise))


class Siamese(Tracked):
    def __init__(self):
        super().__init__("loss")
        self.embed = keras.Sequential([layers.Dense(64, "relu"), layers.Dense(8)])

    def losses_of(self, data):
        anchor, near, far = map(self.embed, data)
        gap = ops.sum((anchor - near) ** 2 - (anchor - far) ** 2, -1)
        return [ops.mean(ops.relu(gap + 0.5))]


class Distiller(keras.Model):
    def __init__(self, teacher):
        super().__init__()
        self.teacher, self.student = teacher, mlp(PIXELS, 10)
        teacher.trainable = False

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
        soft = ops.softmax(self.teacher(x) / 3)
        return ops.mean(keras.losses.categorical_crossentropy(soft, y_pred / 3, True))


class GAN(Tracked):
    def __init__(self):
        super().__init__("d_loss", "g_loss")
        self.generator, self.critic = mlp(16, PIXELS, "sigmoid"), mlp(PIXELS, 1)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(self.noise(real[:, :16])))
            d_loss = ops.mean(ops.softplus(fake) + ops.softplus(-self.critic(real)))
            g_loss = ops.mean(ops.softplus(-fake))
        for optimizer, loss, weights in [
            (self.d_optimizer, d_loss, self.critic.trainable_weights),
            (self.g_optimizer, g_loss, self.generator.trainable_weights),
        ]:
            optimizer.apply(tape.gradient(loss, weights), weights)
        return self.log([d_loss, g_loss])


def _unlabelled(model, *optimizers):
    model.compile(*optimizers)
    return model, {"x": flat_digits()[0], "epochs": 4}


def siamese(optimizer):
    x, y = flat_digits()
    by_class, random = np.argsort(y, kind="stable"), np.random.default_rng(0)
    order = random.permutation(len(x) - 1)
    rows = by_class[order], by_class[order + 1], random.permutation(len(order))
    triplets = tf.data.Dataset.from_tensor_slices(tuple(x[each] for each in rows))
    model = Siamese()
    model.compile(optimizer())
    return model, {"x": triplets.batch(32), "epochs": 4}


def distillation(optimizer):
    (x, y), teacher = flat_digits(), mlp(PIXELS, 10)
    teacher.compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
    teacher.fit(x, y, epochs=6, verbose=0)
    model = Distiller(teacher)
    model.compile(optimizer(), metrics=["sparse_categorical_accuracy"])
    return model, {"x": x, "y": y, "epochs": 4}


PROGRAMS = {
    "vae": lambda optimizer: _unlabelled(VAE(), optimizer()),
    "diffusion": lambda optimizer: _unlabelled(Diffusion(), optimizer()),
    "gan": lambda optimizer: _unlabelled(GAN(), optimizer(2e-4), optimizer(2e-4)),
    "siamese": siamese,
    "distillation": distillation,
}
