"""Says which private part of a framework has gone, before other tests fail."""

import ast
import inspect
import io
import pkgutil
import re

import keras
import pytest

from keras_adamtype.backend import keras_private
from keras_adamtype.diagnosis.backend import model_private
from tests import helpers as h

pytestmark = [pytest.mark.each_backend, pytest.mark.keras_behaviour]

SOURCES = {
    p: ast.parse(p.read_text()) for p in (h.ROOT / "keras_adamtype").rglob("*.py")
}


def built(name, **options):
    """Return a built Keras optimizer with every option that adds private state."""
    optimizer = getattr(keras.optimizers, name)(
        use_ema=True, gradient_accumulation_steps=2, **options
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(h.variables())
    return optimizer


def weights_file():
    """Return an entry of a weights file, as `save_own_variables` gets it."""
    from keras.src.saving.saving_lib import H5IOStore

    return H5IOStore(io.BytesIO(), mode="w").make("entry", {"name": "x"})


def built_metrics():
    model, rows = h.small_model("sgd", metrics=["mae"]), keras.KerasTensor((2, 1))
    model_private.build_metrics(model, rows, rows)
    return model._compile_metrics


def imported(path):
    """Return a function that imports `path`, for tests of that back end to call."""
    return lambda: pkgutil.resolve_name(path)


# (on which back end, or on all; what has them; their names)
PRIVATE = [
    (
        None,
        lambda: built("Adam", amsgrad=True),
        "_accumulated_gradients _backend_apply_gradients _exclude_from_weight_decay "
        "_exclude_from_weight_decay_pattern _get_variable_index _iterations "
        "_learning_rate _model_variables_moving_average _trainable_variables "
        "_backend_update_step _clip_gradients _use_weight_decay _var_key",
    ),
    (
        None,
        lambda: h.small_model("sgd"),
        "_flatten_layers _initial_epoch train_function _compile_loss "
        "_compile_metrics "
        "_call_has_training_arg _trainable _trainable_variables _symbolic_build",
    ),
    (
        None,
        lambda: h.small_model("sgd"),
        "_tracker _inbound_nodes _outbound_nodes _loss_ids _maybe_build "
        "_compile_config",
    ),
    (None, lambda: keras.Variable(1.0), "_value"),
    (
        "tensorflow",
        imported("tensorflow.python.ops.stateful_random_ops"),
        "global_generator",
    ),
    (
        None,
        lambda: h.small_model("sgd")._compile_loss,
        "_flat_losses",
    ),
    (None, built_metrics, "_flat_metrics _flat_weighted_metrics"),
    (
        None,
        imported("keras.src.trainers.data_adapters"),
        "get_data_adapter data_adapter_utils array_slicing",
    ),
    (
        "tensorflow",
        lambda: imported("tensorflow:data.Dataset")().range(2),
        "_functions _inputs",
    ),
    ("tensorflow", lambda: h.small_model("sgd"), "_maybe_symbolic_build"),
    ("jax", imported("keras.src.backend.jax.trainer"), "is_nnx_enabled"),
    (None, keras.losses.MeanSquaredError, "_fn_kwargs"),
    (None, imported("keras.src.backend"), "compute_output_spec"),
    (
        "tensorflow",
        lambda: imported("tensorflow:function")()(abs),
        "_omit_frequent_tracing_warning _clone",
    ),
    (None, imported("keras.src.backend.common.masking"), "get_keras_mask"),
    (
        "tensorflow",
        lambda: keras.activations.sigmoid(keras.ops.ones(2)),
        "_keras_logits",
    ),
    (None, weights_file, "_h5_entry_group"),
    ("jax", lambda: h.small_model("sgd"), "_get_state_sharding_spec _jax_state_synced"),
    (None, imported("keras.src.backend.common.global_state"), "get_global_attribute"),
    (
        None if hasattr(keras.optimizers, "MultiOptimizer") else "none",
        lambda: keras.optimizers.MultiOptimizer(lambda variable: None),
        "_optimizer_map",
    ),
    (
        "tensorflow",
        lambda: built("SGD"),
        "_distribution_strategy _all_reduce_sum_gradients",
    ),
    (
        "tensorflow",
        imported("tensorflow.python.framework.config"),
        "is_op_determinism_enabled",
    ),
    (
        "torch",
        imported("torch._utils"),
        "_flatten_dense_tensors _unflatten_dense_tensors",
    ),
    (None, imported("keras.src.backend.common.stateless_scope"), "in_stateless_scope"),
    ("tensorflow", lambda: h.variables()[0].value, "_distribute_strategy"),
    ("tensorflow", imported("tensorflow"), "__internal__"),
    (
        "tensorflow",
        imported("tensorflow:__internal__.distribute.interim"),
        "maybe_merge_call",
    ),
    ("tensorflow", imported("tensorflow:__internal__"), "get_enclosing_xla_context"),
    ("torch", imported("torch"), "_foreach_copy_ _chunk_cat"),
    ("torch", imported("torch.utils._python_dispatch"), "TorchDispatchMode"),
    ("torch", imported("torch:ops.aten.rand.default"), "_schema"),
    (
        "torch",
        imported("torch.distributed.tensor.experimental"),
        "implicit_replication",
    ),
]


@pytest.mark.parametrize(
    ("owner", "names"), [row[1:] for row in PRIVATE if row[0] in (None, h.BACKEND)]
)
def test_private_names_exist(owner, names):
    found = owner()
    gone = [name for name in names.split() if not hasattr(found, name)]
    assert not gone, f"{gone} have gone from {found}: adapt keras_adamtype/backend"


def test_apply_calls_the_hook_that_we_override():
    assert "self._backend_apply_gradients(" in inspect.getsource(keras.Optimizer.apply)


def test_everything_taken_from_tensorboard_exists():
    """None of it is in TensorBoard's public API."""
    paths = [
        (node.module, alias.name)
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tensorboard")
        for alias in node.names
    ]
    assert len(paths) >= 6
    for module, name in paths:
        assert hasattr(__import__(module, fromlist=[name]), name), (module, name)


def test_every_private_name_is_listed_and_used_in_the_back_end_folder_only():
    ours, used = set(), {}
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                ours.add(node.target.id)
            elif isinstance(node, ast.Attribute):
                is_own = (
                    isinstance(node.ctx, ast.Store)
                    and ast.unparse(node.value) == "self"
                )
                ours.add(node.attr) if is_own else used.setdefault(
                    node.attr, set()
                ).add(path)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "getattr",
                "hasattr",
            ):
                used.setdefault(ast.unparse(node.args[1]).strip("'"), set()).add(path)
    listed = {name for row in PRIVATE for name in row[2].split()}
    for name, paths in used.items():
        if re.match(r"_[a-z]|__internal", name) and (
            name not in ours or name in listed
        ):
            assert name in listed, f"{name} is used in {paths}, but not listed here"
            assert all(
                "backend" in path.parts[len(h.ROOT.parts) :] for path in paths
            ), name


@h.only_on("jax")
def test_sync_state_raises_if_keras_has_removed_its_method():
    with pytest.raises(AttributeError, match="state_sync"):
        keras_private.sync_state(object())


def patches_in(tree):
    """Yield each place where this syntax tree could set another object's attribute."""
    for node in ast.walk(tree):
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        is_own = name == "__setattr__" and ast.unparse(node).startswith("super()")
        if name in ("patched", "intercepted", "__dict__", "__setattr__") and not is_own:
            yield name
        is_call = isinstance(node, ast.Call)
        if is_call and re.match(r"(setattr|delattr)\((?!self\b)", ast.unparse(node)):
            yield ast.unparse(node)
        is_store = isinstance(getattr(node, "ctx", None), ast.Store)
        written = r"vars\((?!self\b).*\)(\[|\.(update|setdefault|pop|clear)\()"
        if (is_call or is_store) and re.match(written, ast.unparse(node)):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "code",
    [
        "patches.intercepted([x], 'call', f)",
        "with patched(x, call=f): pass",
        "setattr(x, 'call', f)",
        "vars(x)['call'] = f",
        "vars(x).update(call=f)",
        "x.__dict__['call'] = f",
    ],
)
def test_the_search_for_patches_finds_each_way_to_patch(code):
    assert [*patches_in(ast.parse(code))]


def test_only_the_back_end_folder_patches_a_users_object():
    # These mark a copy of a rule, and a function that is declared as a check.
    outside = {
        path.name: [*patches_in(tree)]
        for path, tree in SOURCES.items()
        if "backend" not in path.parts[len(h.ROOT.parts) :]
        and path.stem not in ("custom_rules", "engine")
    }
    assert {name: found for name, found in outside.items() if found} == {}
