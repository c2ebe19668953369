"""What can be known of CUDA and MPS without either."""

import collections
import functools
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_adamtype.backend import platform
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.terms.keras_reader import KerasOptimizerReader
from keras_adamtype.terms.reader import OptimizerReader
from tests import helpers as h

if h.BACKEND != "torch":
    pytest.skip("for torch only", allow_module_level=True)

import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.each_backend

SHAPES = [(600, 600), (3, 4), (5,), (5,), ()]
READ = "_local_scalar_dense"
OPTIONS = [
    {},
    {"global_clipnorm": 1.0, "weight_decay": 0.1, "use_ema": True},
    {"clipnorm": 1.0, "state_dtype": "bfloat16", "guard": True},
]


class Recorder(TorchDispatchMode):
    """Counts the operations that PyTorch runs, and notes their devices."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = collections.Counter(), set()
        self.mixed = []  # the operations whose operands are on two devices

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.calls[operation.name().removeprefix("aten::")] += 1
        if READ in operation.name() and arguments[0].is_meta:
            return False
        operands = filter(torch.is_tensor, keras.tree.flatten(arguments))
        if len({x.device for x in operands}) > 1:
            self.mixed.append(operation.name())
        result = operation(*arguments, **(keywords or {}))
        tensors = filter(torch.is_tensor, keras.tree.flatten([arguments, result]))
        self.devices |= {x.device.type for x in tensors}
        return result


def second_update(make, shapes=SHAPES, device="meta", kind=OptimizerReader):
    """Return the record of a monitored update, after the first has set things up."""
    with keras.device(device):
        weights, optimizer = h.variables(shapes), make()
        gradients = [keras.ops.ones(shape) for shape in shapes]
        watch = kind(optimizer, 1)
        with watch.measuring(failsafe := Failsafe("The test"), True):
            for recorder in Recorder(), Recorder():
                with recorder:
                    optimizer.apply(gradients, weights)
                    watch.trace.add_loss(gradients[-1], True)
    assert not failsafe.has_warned
    return recorder


def dispatch_keys(lists):
    """Return the keys in lists such as "CPU, CUDA", from PyTorch's kernel table."""
    return {key.strip() for each in lists for key in each.split(",")}


@functools.cache
def kernels():
    """Return the dispatch keys of each operation, from PyTorch's own table."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    table = yaml.load(path.read_text(), yaml.CSafeLoader)
    entries = {entry["func"].split("(")[0]: entry for entry in table}

    def keys(entry):
        delegate = entries.get(entry.get("structured_delegate"), {})
        listed = [*entry.get("dispatch", ()), *delegate.get("dispatch", ())]
        # Its generator writes these two.
        listed += ["CPU, CUDA"] * ("ufunc_inner_loop" in entry | delegate)
        return dispatch_keys(listed) or {"Composite"}

    return {name: keys(entry) for name, entry in entries.items()}


def lacking(calls, device):
    """Return the operations among `calls` that have no kernel for `device`."""
    return [
        name
        for name in calls
        if not any(
            key == device or key.startswith("Composite") for key in kernels()[name]
        )
    ]


def test_the_kernel_table_shows_an_operation_that_mps_lacks():
    assert lacking(["take", "add.Tensor"], "MPS") == ["take"]


def test_dispatch_keys_are_read_with_or_without_spaces():
    assert dispatch_keys(["CPU, MPS", "CUDA,MTIA"]) == {"CPU", "MPS", "CUDA", "MTIA"}


@h.every_rule
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "features", "guarded"])
def test_an_update_stays_on_its_device_and_has_kernels_there(rule, options):
    seen = second_update(lambda: h.make(rule, False, **options))
    assert seen.devices == {"meta"}
    assert seen.calls[READ] == ("guard" in options)
    assert lacking(seen.calls, "CUDA") == lacking(seen.calls, "MPS") == []


def test_the_automatic_rate_stays_on_its_device_and_has_kernels_there():
    with keras.device("meta"):
        optimizer = h.auto(total_steps=9)
    # The first update alone reads the count, which this device does not hold.
    auto_rate_of(optimizer)._calls = 1
    seen = second_update(lambda: optimizer)
    assert (seen.devices, seen.calls[READ]) == ({"meta"}, 0)
    assert lacking(seen.calls, "CUDA") == lacking(seen.calls, "MPS") == []


def test_measuring_a_keras_optimizer_stays_on_its_device_and_has_kernels_there():
    watched = second_update(keras.optimizers.Adam, kind=KerasOptimizerReader)
    assert watched.devices == {"meta"}
    assert lacking(watched.calls, "MPS") == []


@pytest.mark.parametrize(
    "rate",
    [
        lambda: torch.tensor(1e-3),
        lambda: torch.tensor(1e-3, dtype=torch.float64),
        lambda: np.float64(1e-3),
    ],
    ids=["float32", "float64", "numpy"],
)
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda rate: h.make("Adam", learning_rate=rate), OptimizerReader),
        (lambda rate: h.make("Adam", beta_1=rate), OptimizerReader),
        (keras.optimizers.Adam, KerasOptimizerReader),
    ],
    ids=["learning_rate", "beta_1", "keras"],
)
def test_a_rate_that_is_computed_on_the_host_moves_to_the_device(make, kind, rate):
    mixed = second_update(lambda: make(rate), kind=kind).mixed
    # Keras' own step multiplies by the host's scalar, which PyTorch allows.
    assert set(mixed) <= (
        {"aten::mul.Tensor"} if kind is KerasOptimizerReader else set()
    )


@pytest.mark.parametrize("start", [0.0, torch.finfo().min], ids=["zero", "lowest"])
def test_the_least_stepsize_does_not_depend_on_where_a_maximum_starts(
    start, monkeypatch
):
    """CUDA's `_foreach_max` starts from 0 before PyTorch 2.11, and then from lowest."""

    def foreach_max(tensors):
        return [x.max().clamp_min(start) for x in tensors]

    def stepsize_min(device, steps, **options):
        with platform.pretending(device):
            optimizer = h.make("RMSProp", **options)
            h.train(optimizer, h.variables(), steps)
        return optimizer.terms()["stepsize_min"]

    monkeypatch.setattr(torch, "_foreach_max", foreach_max)
    reference = h.reference_for("RMSProp", h.variables())
    for step in h.gradients(3):
        reference.step(h.flat(step))
    expected = reference.terms["stepsize_min"]
    assert stepsize_min("gpu", h.gradients(3)) == pytest.approx(expected, rel=1e-5)
    # With no gradient and no ε, no coordinate has a stepsize.
    zeros = [[np.zeros(shape) for shape in h.SHAPES]]
    assert stepsize_min("gpu", zeros, epsilon=0) == 0


def test_more_small_variables_launch_no_more_kernels():
    def launches(count):
        shapes = [(3, 4), (2, 6), (5,)] * count + [()]
        calls = second_update(lambda: h.make("AMSGrad"), shapes, "cpu").calls
        return sum(
            n
            for name, n in calls.items()
            if "view" not in name and name != "slice.Tensor"
        )

    assert launches(30) == launches(3) < 200
