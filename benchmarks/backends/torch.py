import keras
import torch

from benchmarks.shapes import arrays
from keras_adamtype.backend.active import ops


def wait():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def wait_for(model):
    wait()


def _tensors(shapes, seed):
    return [keras.ops.convert_to_tensor(x) for x in arrays(shapes, seed)]


def update(optimizer, shapes):
    weights = [keras.Variable(x) for x in _tensors(shapes, 0)]
    return ops.updater(optimizer, weights, _tensors(shapes, 1))


def fused_optimizer(shapes):
    weights = [torch.nn.Parameter(x) for x in _tensors(shapes, 0)]
    for weight, gradient in zip(weights, _tensors(shapes, 1), strict=True):
        weight.grad = gradient
    return torch.optim.Adam(weights, amsgrad=True, fused=True).step


PEERS = {"fused torch.optim": fused_optimizer}


def stream(shapes):
    pairs = list(zip(_tensors(shapes, 0), _tensors(shapes, 1), strict=True))
    return lambda: [x.add_(y) for x, y in pairs]


def gpu_peak():
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
