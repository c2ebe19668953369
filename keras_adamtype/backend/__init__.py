"""Compilation, distribution and arithmetic, and every use of private API.

`protocol.Backend` says what a back end offers, and `active.ops` is the one in use.
"""

# Importing Keras imports our optimizers, so it must not happen halfway through a
# module of this package that they need.
import keras  # noqa: F401
