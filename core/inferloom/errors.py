"""Every expected failure is an `InferloomError` whose message names the cause and the way out."""

import difflib
from collections.abc import Iterable

__all__ = [
    "BackendError",
    "ContextOverflow",
    "DeviceFailed",
    "InferloomError",
    "InvalidInput",
    "ModelClosed",
    "ModelFileError",
    "ModelTooLarge",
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


class ModelTooLarge(BackendError):
    """A model's weights do not fit the host's memory, so `auto` tries no other backend."""


class DeviceFailed(BackendError):
    """A device can run nothing more in this process, so the model closes."""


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
