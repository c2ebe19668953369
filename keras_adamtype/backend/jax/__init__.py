"""The JAX back end. `backend/protocol.py` documents its public functions.

`arithmetic` has the operations on arrays, `running` the runner and the buffers, and
`stepping` what concerns a model's training step.
"""

# ruff: noqa: F403
from keras_adamtype.backend.jax.arithmetic import *
from keras_adamtype.backend.jax.running import *
from keras_adamtype.backend.jax.stepping import *
