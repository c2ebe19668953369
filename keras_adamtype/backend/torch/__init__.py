"""The PyTorch back end."""

# ruff: noqa: F403
from keras_adamtype.backend.torch.arithmetic import *
from keras_adamtype.backend.torch.running import *
from keras_adamtype.backend.torch.stepping import *
