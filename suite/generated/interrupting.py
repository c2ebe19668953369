"""Presses Ctrl-C at a repeatable moment inside a call of the package."""

import contextlib
import os
import signal
import sys

import keras_adamtype

_PACKAGE = os.path.dirname(keras_adamtype.__file__) + os.sep


@contextlib.contextmanager
def ctrl_c(first, second=None):
    """Send SIGINT as the package enters a function, and catch the interrupt.

    Args:
        first: How many of the package's function calls come before the signal.
        second: How many more come before another, which then lands in the clean-up.
    """
    # Python removes a hook that raises, so each signal needs a hook of its own.
    trace, profile = sys.gettrace(), sys.getprofile()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def press_first():
        if second:
            sys.setprofile(_after_calls(second, _press))
        _press()

    sys.settrace(_after_calls(first, press_first))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(trace)
        sys.setprofile(profile)
        signal.signal(signal.SIGINT, handler)


def _press():
    signal.raise_signal(signal.SIGINT)


def _after_calls(count, action):
    def hook(frame, event, _):
        nonlocal count
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            count -= 1
            if count == 0:
                action()

    return hook
