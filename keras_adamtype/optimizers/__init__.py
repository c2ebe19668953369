"""Algorithm 1, its convergence terms, and the rules."""

# Importing the rules registers them with Keras. Keras comes first, since importing it
# imports this package, which must then not be halfway through a module.
import keras  # noqa: F401

from keras_adamtype.optimizers import rules, schedules  # noqa: F401
