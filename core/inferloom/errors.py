"""Every expected failure is an `InferloomError` whose message names the cause and the way out."""

import difflib
from collections.abc import Iterable, Mapping

__all__ = [
    "BackendError",
    "ContextOverflow",
    "InferloomError",
    "InvalidInput",
    "ModelClosed",
    "ModelFileError",
    "PluginError",
    "UnsupportedJob",
    "UnsupportedModel",
    "install_hint",
    "suggest",
]


class InferloomError(Exception):
    """Base of all expected failures."""


class ModelFileError(InferloomError):
    """A model cannot be found, fetched or read."""


class UnsupportedModel(InferloomError):
    """A sound model needs something that no installed plugin provides."""


class UnsupportedJob(InferloomError):
    """The model cannot do what was asked, such as an encoder asked to generate."""


class InvalidInput(InferloomError, ValueError):
    """A prompt, message, file or option is wrong."""


class ContextOverflow(InvalidInput):
    """An input does not fit the model's context."""


class BackendError(InferloomError):
    """A backend is unknown, cannot run here, or ran out of memory."""


class PluginError(InferloomError):
    """A plugin failed to load or broke the rules of its hook."""


class ModelClosed(InferloomError):
    """The model was closed, or belongs to the process that this one was forked from."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def install_hint(extra: str) -> str:
    """Say how to install one of the optional extras."""
    return f'Install it from your clone of inferloom with: pip install ".[{extra}]"'


def different_settings(earlier: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """What keeps a run from resuming an earlier one, or None if their settings are the same."""

    def shown(value: object) -> str:
        return "not set" if value is None else f"{value!r:.60}"

    changes = [
        f"{name} was {shown(earlier.get(name))} and is now {shown(now.get(name))}"
        for name in sorted({*earlier, *now})
        if earlier.get(name) != now.get(name)
    ]
    return f"different settings: {'; '.join(changes)}" if changes else None
