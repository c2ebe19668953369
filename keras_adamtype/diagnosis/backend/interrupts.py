"""Holds Ctrl-C back while the global random generators are being put back."""

import _thread
import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_RETRY_AFTER = 0.05  # seconds


@contextlib.contextmanager
def uninterrupted_clean_ups() -> Iterator[None]:
    """Let Ctrl-C wait for the `__exit__` of any context that is opened inside this."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    has_own_handler = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    if has_own_handler or not is_main_thread:
        yield
        return
    retries: list[threading.Timer] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        for retry in retries:
            retry.cancel()
        retries.clear()
        if not any(
            f.f_code.co_name == "__exit__" for f, _ in traceback.walk_stack(frame)
        ):
            raise KeyboardInterrupt
        retries.append(threading.Timer(_RETRY_AFTER, _thread.interrupt_main))
        retries[-1].start()

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if retries:
            raise KeyboardInterrupt
