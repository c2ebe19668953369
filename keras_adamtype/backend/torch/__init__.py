"""The PyTorch back end. `backend/protocol.py` documents its public functions.

`arithmetic` has the operations on tensors, `running` the runner and the buffers, and
`stepping` what concerns a model's training step. They use `foreach` for lists of
tensors on an accelerator, and `shards` for tensors that processes share.
"""

# ruff: noqa: F403
from keras_adamtype.backend.torch.arithmetic import *
from keras_adamtype.backend.torch.running import *
from keras_adamtype.backend.torch.stepping import *
