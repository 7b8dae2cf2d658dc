"""Taint tracking: which characters of a rendered prompt are the template's own.

Only those may form a control token. A plain `str` counts as the caller's, so an operation that
loses track turns a control token into text, and never the other way round.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

_BLANK = "\0"
_KEEP_SPACES = bytes(byte if chr(byte).isspace() else 0 for byte in range(256))
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # none is past U+3000
_NON_ASCII_SPACE = re.compile(r"[^\S\0-\x7f]")


class OwnText(str):
    """A string with a shadow: a copy in which the caller's characters are replaced by NUL.

    Whitespace is kept, so that `strip` and `split` cut a string and its shadow in the same places.
    """

    _shadow: str

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return _with_shadow(super().__getitem__(key), self._shadow[key])


def own(text: str) -> OwnText:
    return _with_shadow(text, text)


def is_own(text: str, start: int, end: int) -> bool:
    shadow = text._shadow[start:end] if isinstance(text, OwnText) else ""
    return bool(shadow.strip()) and _BLANK not in shadow


def join(parts: Sequence[str]) -> str:
    text = "".join(parts)
    if not any(isinstance(part, OwnText) for part in parts):
        return text
    return _with_shadow(text, "".join(map(_shadow_of, parts)))


def traced(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a text operation, then again on the shadows to see where the template's text went."""
    result = operation(*args, **kwargs)
    if not isinstance(result, str | list | tuple) or not _holds_own([*args, *kwargs.values()]):
        return result
    try:
        named = {name: _shadow_of(value) for name, value in kwargs.items()}
        return _attach(result, operation(*_shadow_of(args), **named))
    except (TypeError, ValueError, LookupError):
        return result


def _with_shadow(text: str, shadow: str) -> OwnText:
    marked = OwnText(text)
    marked._shadow = shadow
    return marked


def _holds_own(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_own, value))
    return isinstance(value, OwnText)


def _shadow_of(value: Any) -> Any:
    if isinstance(value, OwnText):
        return value._shadow
    if isinstance(value, str):
        if _NON_ASCII_SPACE.search(value):
            codes = _code_points(value)
            return (codes * _IS_SPACE.take(codes, mode="clip")).tobytes().decode("utf-32-le")
        return value.encode("ascii", "replace").translate(_KEEP_SPACES).decode()
    if type(value) in (list, tuple):
        return type(value)(map(_shadow_of, value))
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError("anything else could hide text of the caller's")


def _code_points(text: str) -> npt.NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _attach(result: Any, shadow: Any) -> Any:
    """Attach the shadow only if it lines up. A match in the caller's text can shift it."""
    if len(result) != len(shadow):
        return result
    if not isinstance(result, str):
        return type(result)(map(_attach, result, shadow))
    real, in_shadow = _code_points(result), _code_points(shadow)
    return (
        _with_shadow(result, shadow) if np.all((in_shadow == 0) | (in_shadow == real)) else result
    )
