"""A Keras optimizer whose rate warms up and decays, and can be set between runs."""

import keras


def with_warm_up_and_decay(optimizer_class, updates):
    """Return an optimizer that warms up for a tenth of the run, and decays linearly.

    Its `learning_rate` is the peak. Unlike a schedule's, that needs no new compilation.
    """

    class Scheduled(optimizer_class):
        def update_step(self, gradient, variable, learning_rate):
            done = (keras.ops.cast(self.iterations, "float32") + 0.5) / updates
            share = keras.ops.minimum(10 * done, (1 - done) / 0.9)
            super().update_step(gradient, variable, share * learning_rate)

    return Scheduled()
