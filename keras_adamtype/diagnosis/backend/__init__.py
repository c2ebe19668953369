"""What the diagnosis needs of each framework: to copy a model, call it and feed it.

Every private name and every patch of the diagnosis is in this folder.

- `protocol.py` says what a back end offers. `jax.py`, `tensorflow.py` and `torch.py`
  implement it, and `active.model_ops` is the one in use.
- `copying.py` and `keras_copying.py` copy a model. `swaps.py` replaces parts of a copy,
  and `own_fit.py` runs a copy's overridden `fit`.
- `isolation.py` and `interrupts.py` protect the global state that no copy covers.
- `peeking.py` shows the diagnosis the batches that the real `fit` is about to use.
- `model_private.py` holds the other uses of Keras' private names.
"""

# Keras must be imported in full before any of these modules.
import keras_adamtype.backend  # noqa: F401
