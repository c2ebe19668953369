"""The TensorFlow back end. `backend/protocol.py` documents its public functions.

`arithmetic` has the operations on tensors, `running` the runner and the buffers, and
`stepping` what concerns a model's training step or several workers.
"""

# ruff: noqa: F403
from keras_adamtype.backend.tensorflow.arithmetic import *
from keras_adamtype.backend.tensorflow.running import *
from keras_adamtype.backend.tensorflow.stepping import *
