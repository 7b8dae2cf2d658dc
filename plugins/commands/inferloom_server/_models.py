"""Names and loads the models that a server is to hold."""

import collections
import contextlib
import inspect
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import attrs

import inferloom
from inferloom import Model, sources
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom_command_kit import ModelOptions, download_bar
from inferloom_server._options import default_options
from inferloom_server._service import Served
from inferloom_server._settings import Settings

_log = logging.getLogger("inferloom.server")


def named(options: Sequence[ModelOptions], aliases: Sequence[str]) -> dict[str, ModelOptions]:
    """Without an alias, a file or folder goes by its last name and a hub model by its id."""
    if len(aliases) > len(options):
        raise InvalidInput(f"There are {len(aliases)} aliases for {len(options)} models.")
    unnamed = (each.source for each in options[len(aliases) :])
    names = [*aliases, *(Path(s).absolute().name if Path(s).exists() else s for s in unnamed)]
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
        # Which type `-hf ID` means is known only now.
        is_untyped = name == options.source and name.upper().endswith(":GGUF")
        is_renamed = is_untyped and model.info.source not in models
        # As in llama-server, an alias may list several names.
        first, *others = name.split(",") if name not in options.source else [name]
        first = model.info.source if is_renamed else first.strip()
        base = Served(name=first, model=model, other_names=(name, *map(str.strip, others)))
        served += _with_adapters(base, options.keywords.get("adapters", ()))
    return served


def _with_adapters(base: Served, names: Collection[str]) -> list[Served]:
    """As in llama-server, a single adapter applies to a request that names no model."""
    if taken := {base.name, *base.other_names}.intersection(names):
        raise InvalidInput(f"An adapter and its model are named {min(taken)!r}. Use NAME=SOURCE.")
    adapted = [Served(name=name, model=base.model, adapter=name) for name in names]
    return [*adapted, base] if len(adapted) == 1 else [base, *adapted]


def _load(options: ModelOptions, registry: Registry) -> Model:
    keywords = dict(options.keywords)
    # `open_checkpoint` applies the options that it takes, so `load` must not get them again.
    taken = keywords.keys() & inspect.signature(sources.open_checkpoint).parameters
    opening = {name: keywords.pop(name) for name in taken}
    overrides = opening.pop("overrides", {})
    # llama-server's flags for rope leave out the architecture, which is known only once it is open.
    rope_overrides = {key: value for key, value in overrides.items() if key.startswith("rope.")}
    opening["overrides"] = {key: overrides[key] for key in overrides if key not in rope_overrides}
    with download_bar() as progress:
        checkpoint = sources.open_checkpoint(options.source, registry, progress=progress, **opening)
    settings = {f"{checkpoint.architecture}.{key}": value for key, value in rope_overrides.items()}
    checkpoint = attrs.evolve(checkpoint, metadata={**checkpoint.metadata, **settings})
    if context := keywords.get("context"):
        # One -c stands for all models, and an embedder's positions are usually fewer.
        graph, _ = sources.build_graph(checkpoint, registry, context=context)
        if context > (positions := graph.table_rows(graph.positions) or context):
            message = "%s has only %d positions, so that is its context, not %d."
            _log.warning(message, options.source, positions, context)
            del keywords["context"]
    with download_bar() as progress:
        return inferloom.load(checkpoint, progress=progress, plugins=registry.extras, **keywords)


def _check(model: Model, settings: Settings) -> None:
    """Raise at the start what would otherwise fail every request."""
    _ = model.chat_template
    if "generate" in model.info.jobs:
        options = default_options(settings, model, "generate") | {"max_tokens": None}
        model.check_options("generate", **options)
