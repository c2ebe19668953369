import gc
import os

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
pytest.register_assert_rewrite("tests.helpers")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")

import keras  # noqa: E402

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    # Two devices for MirroredStrategy. TensorFlow accepts this only before first use.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )


def pytest_collection_finish():
    # Tracing sets off many collections, each of which would scan the frameworks.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _xla_as_on_a_large_model(request, monkeypatch):
    """TensorFlow leaves a small model uncompiled, and the tests' models are tiny."""
    is_marked = any(map(request.node.get_closest_marker, ("default_xla", "whole_xla")))
    if is_marked and keras.backend.backend() == "tensorflow":
        for name in ("XLA_STEPS_FROM", "XLA_MEASURES_FROM"):
            monkeypatch.setattr(f"keras_adamtype.backend.tensorflow.running.{name}", 0)


@pytest.fixture
def float64():
    """Let the back end hold float64, which JAX does only on request."""
    if keras.backend.backend() == "jax":
        import jax

        with jax.enable_x64():
            yield
    else:
        yield
