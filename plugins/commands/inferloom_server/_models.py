"""Names and loads the models that a server is to hold."""

import collections
import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inferloom import Model
from inferloom.errors import ContextOverflow, InvalidInput
from inferloom.registry import Registry
from inferloom_command_kit import ModelOptions, load_model
from inferloom_server._service import Served
from inferloom_server._settings import Settings

_log = logging.getLogger("inferloom.server")


def named(options: Sequence[ModelOptions], aliases: Sequence[str]) -> dict[str, ModelOptions]:
    """Without an alias, a file or folder goes by its last name and a hub model by its id."""
    if len(aliases) > len(options):
        raise InvalidInput(f"There are {len(aliases)} aliases for {len(options)} models.")
    sources = (each.source for each in options[len(aliases) :])
    names = [*aliases, *(Path(s).absolute().name if Path(s).exists() else s for s in sources)]
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise InvalidInput(f"Two models are named {name!r}. Give each its own --alias.")
    return dict(zip(names, options, strict=True))


def load_all(
    models: dict[str, ModelOptions],
    settings: Settings,
    registry: Registry,
    owner: contextlib.ExitStack,
) -> list[Served]:
    served = []
    for name, options in models.items():
        model = owner.enter_context(_load(options, registry))
        _check(model, settings)
        served.append(Served(name=name, model=model))
    return served


def _load(options: ModelOptions, registry: Registry) -> Model:
    try:
        return load_model(options, registry)
    except ContextOverflow as error:
        # One -c stands for all models, and an embedder's positions are usually fewer.
        _log.warning("%s: %s Using all of them.", options.source, error)
        return load_model(options, registry, context=None)


def _check(model: Model, settings: Settings) -> None:
    """Raise at the start what would otherwise fail every request."""
    _ = model.chat_template
    if "generate" in model.info.jobs:
        options: dict[str, Any] = settings.defaults_for(has_template=False) | {"max_tokens": None}
        model.check_options("generate", **options)
