"""Settings of the whole process, for the `serve` command alone, which owns it."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

_SWITCH_SECONDS = 0.001
_M_ARENA_MAX = -8


@contextlib.contextmanager
def tuned_for_serving() -> Iterator[None]:
    # glibc gives threads up to eight heaps a core, and each keeps the most that it has ever held.
    # Under the GIL they gain nothing.
    _call_glibc("mallopt", _M_ARENA_MAX, 1)
    # Beside a busy Python thread, the engine waits one such interval at every step.
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(earlier)


def return_free_memory() -> None:
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
