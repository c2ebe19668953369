"""Algorithm 1, its convergence terms, and the rules."""

# Importing the rules registers them with Keras.
from keras_adamtype.optimizers import rules  # noqa: F401
