"""The TensorFlow back end."""

# ruff: noqa: F403
from keras_adamtype.backend.tensorflow.arithmetic import *
from keras_adamtype.backend.tensorflow.running import *
from keras_adamtype.backend.tensorflow.stepping import *
