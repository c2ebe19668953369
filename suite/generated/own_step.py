"""A custom `train_step` for each back end, written as in Keras' guides."""

import keras


class OwnTrainStep:
    """A mixin for a model that defines `error(y, guess)` and `log(loss)`."""

    def train_step(self, *arguments):
        return getattr(self, f"on_{keras.backend.backend()}")(*arguments)

    def on_tensorflow(self, data):
        import tensorflow as tf

        x, y = data
        with tf.GradientTape() as tape:
            loss = self.error(y, self(x, training=True))
        weights = self.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return self.log(loss)

    def on_torch(self, data):
        import torch

        (x, y), weights = data, self.trainable_weights
        loss = self.error(y, self(x, training=True))
        gradients = torch.autograd.grad(loss, [v.value for v in weights])
        with torch.no_grad():
            self.optimizer.apply(gradients, weights)
        return self.log(loss.detach())

    def on_jax(self, state, data):
        import jax

        (weights, others, moments, metrics), (x, y) = state, data

        def loss_of(weights):
            guess, new = self.stateless_call(weights, others, x, training=True)
            return self.error(y, guess), new

        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
        weights, moments = self.optimizer.stateless_apply(moments, gradients, weights)
        pairs = list(zip(self.metrics_variables, metrics, strict=True))
        with keras.StatelessScope(pairs) as scope:
            logs = self.log(loss)
        metrics = [*map(scope.get_current_value, self.metrics_variables)]
        return logs, (weights, others, moments, metrics)
