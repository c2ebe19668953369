"""Finds out which back ends and which version are installed, without loading any."""

import importlib.metadata
import importlib.util
import json
import os
from pathlib import Path

_BACKENDS = ("tensorflow", "jax", "torch")


def choose_backend() -> None:
    """Point Keras to an installed back end, if its default one is missing.

    Call this before Keras is imported. `KERAS_BACKEND` is always respected.
    """
    if os.environ.get("KERAS_BACKEND") or importlib.util.find_spec(_default_backend()):
        return
    installed = [name for name in _BACKENDS if importlib.util.find_spec(name)]
    if not installed:
        raise SystemExit(f"Install one of Keras' back ends: {', '.join(_BACKENDS)}.")
    os.environ["KERAS_BACKEND"] = installed[0]


def _default_backend() -> str:
    """Return the back end that `keras.json` names, or else Keras' own default."""
    path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        return str(json.loads(path.read_bytes())["backend"])
    except (OSError, ValueError, KeyError):
        return "tensorflow"


def package_version() -> str:
    try:
        return importlib.metadata.version("keras-adamtype")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
