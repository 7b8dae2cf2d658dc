"""A model's settings, checked as they are read."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from inferloom.errors import ModelFileError, UnsupportedModel

Choice = TypeVar("Choice")


@attrs.frozen(kw_only=True)
class Config:
    """Checked access to metadata. A missing key without a default, or a wrong value, is named."""

    source: str
    values: Mapping[str, Any] = attrs.field(repr=False)
    prefix: str = ""
    _defaults: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        if value is None:
            value = self._defaults.get(key)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """A view in which these values stand in for absent keys, ahead of a reader's default."""
        return attrs.evolve(self, defaults={**self._defaults, **defaults})

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self._required(key, default)
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
            raise self.wrong(key, f"a whole number of at least {minimum}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if not isinstance(value, int | float | np.number) or not math.isfinite(value):
            raise self.wrong(key, "a finite number")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.number(key, default)) <= 0:
            raise self.wrong(key, "above 0")
        return value

    def numbers(self, key: str) -> list[float]:
        values = self.get(key)
        is_list = isinstance(values, list | tuple | np.ndarray) and len(values) > 0
        if not is_list or not all(isinstance(x, int | float | np.generic) for x in values):
            raise self.wrong(key, "a list of numbers")
        return [float(x) for x in values]

    def texts(self, key: str) -> list[str]:
        """A list of strings, which may be absent."""
        values = self.get(key, [])
        if not isinstance(values, list | tuple) or not all(isinstance(x, str) for x in values):
            raise self.wrong(key, "a list of strings")
        return list(values)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
            raise self.wrong(key, "true or false")
        return bool(value)

    def section(self, key: str) -> "Config":
        """The settings inside a nested object, which may be absent."""
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.wrong(key, "an object")
        prefix = f"{self.prefix}{key}."
        nested = {prefix + name: value for name, value in values.items()}
        return Config(source=self.source, values=nested, prefix=prefix)

    def choice(
        self, key: str, options: Mapping[Any, Choice] | Sequence[Choice], default: object = None
    ) -> Choice:
        """Map a setting to what implements it. One that `options` lacks is refused, not ignored."""
        if not isinstance(options, Mapping):
            options = {option: option for option in options}
        value = self.get(key, default)
        if not isinstance(value, Hashable) or value not in options:
            raise UnsupportedModel(
                f"{self.source}: {self.prefix + key!r} is {value!r:.80}, which is not supported. "
                f"Supported: {', '.join(map(repr, options))}."
            )
        return options[value]

    def wrong(self, key: str, expected: str) -> ModelFileError:
        found = self.get(key)
        return ModelFileError(
            f"{self.source}: {self.prefix + key!r} is {found!r:.80}, but must be {expected}."
        )

    def unsupported(self, key: str, why: str) -> UnsupportedModel:
        found = self.get(key)
        return UnsupportedModel(
            f"{self.source} sets {self.prefix + key!r} to {found!r:.80}, which is not supported: "
            f"{why}."
        )

    def _required(self, key: str, default: object) -> Any:
        value = self.get(key, default)
        if isinstance(value, int) and value.bit_length() > 128:  # would overflow a float
            raise self.wrong(key, "a number of at most 128 bits")
        if value is None:
            raise ModelFileError(f"{self.source} lacks the setting {self.prefix + key!r}.")
        return value
