"""Defers Ctrl-C and SIGTERM to a point where a conversion can stop cleanly."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from inferloom.loader import Progress


@contextlib.contextmanager
def interruptible(progress: Progress) -> Iterator[Progress]:
    """Yield a `progress` that raises after Ctrl-C or SIGTERM, so that the partial file is removed.

    A handler that raised by itself could do so inside a mapped view's finalizer, where Python
    swallows exceptions.
    """
    if threading.current_thread() is not threading.main_thread():
        yield progress
        return
    received: list[int] = []

    def report(task: str, done: int, total: int) -> None:
        if received:
            is_ctrl_c = received[0] == signal.SIGINT
            raise KeyboardInterrupt if is_ctrl_c else SystemExit(128 + received[0])
        progress(task, done, total)

    previous = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield report
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
