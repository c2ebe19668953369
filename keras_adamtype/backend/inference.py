"""NumPy and OpenVINO, which cannot train: just what loading a saved model needs."""

import contextlib
from collections.abc import Callable
from typing import Any

outside_trace = contextlib.nullcontext


def run_once(action: Callable[[], Any]) -> Any:
    return action()
