"""One declaration of an option serves the Python API, the command line and the server."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
import numpy as np

from inferloom.errors import InvalidInput, suggest


@attrs.frozen(kw_only=True)
class Option:
    name: str
    help: str

    type: type
    """`bool`, `int`, `float` and `str` are checked here; any other is left to `convert`."""

    default: Any = None
    minimum: float | None = None
    maximum: float | None = None

    convert: Callable[[Any], Any] | None = None
    """Checks a value and returns it in the form that is used, or raises `ValueError`."""

    flags: tuple[str, ...] = ()
    """Command-line spellings besides `--the-name`."""

    file_flags: tuple[str, ...] = ()
    """Command-line flags that take the value from a text file."""

    from_text: Callable[[str], Any] | None = None
    """Parses a command-line value. An option of type `list` gets one item from each use."""

    only_for: Literal["chat", "generate"] | None = None
    """The server passes it on only to such calls."""

    def checked(self, value: Any) -> Any:
        try:
            value = self._of_type(value)
            if self.minimum is not None and value < self.minimum:
                raise ValueError(f"it must be at least {self.minimum}")
            if self.maximum is not None and value > self.maximum:
                raise ValueError(f"it must be at most {self.maximum}")
            return value if self.convert is None else self.convert(value)
        except InvalidInput:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidInput(f"{self.name}={value!r:.80} is not valid: {error}.") from None

    def _of_type(self, value: Any) -> Any:
        is_flag = isinstance(value, bool | np.bool_)
        if self.type is bool:
            if not is_flag:
                raise ValueError("it must be true or false")
            return bool(value)
        if self.type is int:
            if is_flag or not isinstance(value, numbers.Integral):
                raise ValueError("it must be a whole number")
            return int(value)
        if self.type is float:
            if is_flag or not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise ValueError("it must be a finite number")
            return float(value)
        if self.type is str and not isinstance(value, str):
            raise ValueError("it must be a string")
        return value


def resolve(
    declared: Mapping[str, Option], given: Mapping[str, Any], defaults: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Give every declared option a checked value. None stands for an option that was not given."""
    values = {name: defaults.get(name, option.default) for name, option in declared.items()}
    for name, value in given.items():
        if name not in declared:
            hint = suggest(name, declared) or f" Options: {', '.join(sorted(declared))}."
            raise InvalidInput(f"No option is named {name!r}.{hint}")
        if value is not None:
            values[name] = declared[name].checked(value)
    return values
