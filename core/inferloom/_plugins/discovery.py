"""Finds plugins and calls their hooks. Built-ins come in the same way as any other."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import pluggy

from inferloom import hookspecs
from inferloom._plugins.registry import Plugin, Registry
from inferloom.errors import PluginError

# So that a later release can add a built-in without breaking a plugin that has its name.
_BUILT_IN, _INSTALLED, _GIVEN = range(3)


def discover(plugins: Iterable[object] = ()) -> Registry:
    """Gather the installed plugins and `plugins`: modules or objects with hooks, or file paths.

    An installed plugin that fails is only marked so; one that was asked for by name is an error.
    """
    is_one = isinstance(plugins, str) or not isinstance(plugins, Iterable)
    given = [plugins] if is_one else plugins
    extras = tuple(
        _import_file(Path(item)) if isinstance(item, str | os.PathLike) else item for item in given
    )
    found = list(_installed())
    for extra in extras:
        name = getattr(extra, "__name__", type(extra).__name__)
        origin = getattr(extra, "__file__", "given by the caller")
        plugin = _with_records(Plugin(name=name, origin=origin, precedence=_GIVEN), extra)
        if plugin.error:
            raise PluginError(f"The plugin {name} ({origin}) failed to load: {plugin.error}")
        if not plugin.records:
            raise PluginError(
                f"The plugin {name} ({origin}) registers nothing. "
                "Mark its hooks with @inferloom.hookimpl."
            )
        found.append(plugin)
    return Registry(found, extras)


@functools.cache
def _installed() -> tuple[Plugin, ...]:
    entries = importlib.metadata.entry_points(group="inferloom")
    # Once for each distribution, since every look at its name parses all of its description.
    names = {dist: (dist.name, dist.version) for dist in {each.dist for each in entries} if dist}
    plugins = []
    for entry in sorted(entries, key=lambda entry: entry.name):
        name, version = names[entry.dist] if entry.dist else ("", "")
        precedence = _BUILT_IN if name == "inferloom" else _INSTALLED
        plugin = Plugin(name=entry.name, origin=f"{name} {version}", precedence=precedence)
        plugins.append(_with_records(plugin, entry))
    return tuple(plugins)


def _with_records(plugin: Plugin, source: object) -> Plugin:
    """Call the hooks of a module, an object or an entry point, and note a failure."""
    try:
        module = source.load() if isinstance(source, importlib.metadata.EntryPoint) else source
        return attrs.evolve(plugin, records=tuple(_records(module)))
    except (Exception, SystemExit) as error:
        return attrs.evolve(plugin, error=f"{type(error).__name__}: {error}")


def _records(module: object) -> Iterator[Any]:
    # A manager for each plugin, so that a hook that raises takes no other plugin with it.
    manager = pluggy.PluginManager("inferloom")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(module)
    except pluggy.PluginValidationError as error:
        raise PluginError(
            "This inferloom's hooks take no arguments; the plugin may need a newer one. "
            + " ".join(str(error).split())
        ) from None
    for caller in manager.get_hookcallers(module) or ():
        if caller.spec is None:
            known = [name for name in vars(hookspecs) if name.startswith("inferloom_")]
            raise PluginError(
                f"This inferloom has no hook {caller.name!r}; the plugin may need a newer one. "
                f"Its hooks are {', '.join(known)}."
            )
        (allowed,) = typing.get_args(caller.spec.function.__annotations__["return"])
        for records in caller():
            if not isinstance(records, Iterable):
                raise PluginError(f"{caller.name} must return a list, even of one record.")
            for record in records:
                if not isinstance(record, allowed):
                    raise PluginError(f"{caller.name} returned {record!r:.80}, not {allowed}.")
                yield record


def _import_file(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"inferloom_plugin_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise PluginError(f"The plugin {str(path)!r} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and pickle look a class's module up there
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[spec.name]
        raise PluginError(
            f"The plugin {path} failed to load: {type(error).__name__}: {error}"
        ) from error
    return module
