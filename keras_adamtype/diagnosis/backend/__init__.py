"""What the diagnosis needs of each framework: to copy a model, call it and feed it.

`protocol.py` says what a back end offers, and `active.model_ops` is the one in use.
Every private name and every patch of the diagnosis is in this folder.
"""

# Keras must be imported in full before any of these modules.
import keras_adamtype.backend  # noqa: F401
