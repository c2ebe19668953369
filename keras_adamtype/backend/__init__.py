"""Compilation, distribution and arithmetic, per back end.

`tensorflow`, `jax` and `torch` each offer the same names, and `active.ops` is the
one in use. `keras_private` is the only module that touches Keras' private API.
"""

# Importing Keras imports our optimizers, so it must not happen halfway through a
# module of this package that they need.
import keras  # noqa: F401
