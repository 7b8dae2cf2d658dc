"""Finds plugins and holds what they register. Built-ins come in the same way as any other."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import pluggy

from inferloom import hookspecs
from inferloom.architecture import Architecture
from inferloom.backend import Backend
from inferloom.command import Command
from inferloom.errors import InferloomError, PluginError, suggest
from inferloom.loader import Loader, Quantization
from inferloom.ops import Kernel, Op
from inferloom.sampling import SamplerKind
from inferloom.tensor import WeightType
from inferloom.tokenizer import TokenizerKind

Record = TypeVar("Record")


@attrs.frozen(kw_only=True)
class Plugin:
    name: str
    origin: str
    """The distribution and its version, or the file."""
    records: tuple[Any, ...] = ()
    error: str | None = None


class Catalog(Mapping[str, Record]):
    """The records of one kind, by name. A name that two plugins claim fails only when used."""

    def __init__(self, noun: str, kind: type[Record], plugins: Iterable[Plugin]):
        self.noun = noun
        self._claims: dict[str, list[tuple[Plugin, Record]]] = {}
        self._broken = [plugin.name for plugin in plugins if plugin.error]
        for plugin in plugins:
            for record in plugin.records:
                name: str = record.name
                if isinstance(record, kind):
                    self._claims.setdefault(name, []).append((plugin, record))

    def __iter__(self) -> Iterator[str]:
        return iter(self._claims)

    def __len__(self) -> int:
        return len(self._claims)

    def __contains__(self, name: object) -> bool:
        return name in self._claims

    def __getitem__(self, name: str) -> Record:
        claims = self._claims[name]
        if len(claims) > 1:
            rivals = " and ".join(f"{plugin.name} ({plugin.origin})" for plugin, _ in claims)
            raise PluginError(
                f"The {self.noun} {name!r} is claimed by {rivals}. Remove or rename one of them."
            )
        return claims[0][1]

    def claims(self) -> list[Record]:
        """Every record, those with a disputed name included."""
        return [record for claims in self._claims.values() for _, record in claims]

    def require(self, name: str, error: type[InferloomError]) -> Record:
        """Look a name up, or raise `error` with the names that there are."""
        if name not in self:
            raise error(f"No {self.noun} is named {name!r}.{suggest(name, self)} {self.listing()}")
        return self[name]

    def listing(self) -> str:
        text = f"Installed: {', '.join(sorted(self)) or 'none'}."
        if self._broken:
            text += f" Plugins that failed to load: {', '.join(self._broken)}; "
            text += "`inferloom plugins` says why."
        return text


class Registry:
    """`extras` is what was given besides the installed plugins, to pass on as `plugins=`."""

    def __init__(self, plugins: Iterable[Plugin], extras: tuple[object, ...] = ()):
        self.plugins = tuple(plugins)
        self.extras = extras
        self.architectures = Catalog("architecture", Architecture, self.plugins)
        self.backends = Catalog("backend", Backend, self.plugins)
        self.commands = Catalog("command", Command, self.plugins)
        self.kernels = Catalog("kernel", Kernel, self.plugins)
        self.loaders = Catalog("loader", Loader, self.plugins)
        self.ops = Catalog("op", Op, self.plugins)
        self.quantizations = Catalog("quantization", Quantization, self.plugins)
        self.samplers = Catalog("sampler", SamplerKind, self.plugins)
        self.tokenizers = Catalog("tokenizer", TokenizerKind, self.plugins)
        self.weight_types = Catalog("weight type", WeightType, self.plugins)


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
        plugin = _load(name, origin, functools.partial(_same, extra))
        if plugin.error:
            raise PluginError(f"The plugin {name} ({origin}) failed to load: {plugin.error}")
        if not plugin.records:
            raise PluginError(
                f"The plugin {name} ({origin}) registers nothing. "
                "Mark its hooks with @inferloom.hookimpl."
            )
        found.append(plugin)
    return Registry(found, extras)


def _same(module: object) -> object:
    return module


@functools.cache
def _installed() -> tuple[Plugin, ...]:
    entries = importlib.metadata.entry_points(group="inferloom")
    # Once for each distribution, since every look at its name parses all of its description.
    origins = {dist: f"{dist.name} {dist.version}" for dist in {e.dist for e in entries} if dist}
    return tuple(
        _load(entry.name, origins[entry.dist] if entry.dist else "", entry.load)
        for entry in sorted(entries, key=lambda entry: entry.name)
    )


def _load(name: str, origin: str, import_plugin: Callable[[], object]) -> Plugin:
    try:
        return Plugin(name=name, origin=origin, records=tuple(_records(import_plugin())))
    except (Exception, SystemExit) as error:
        return Plugin(name=name, origin=origin, error=f"{type(error).__name__}: {error}")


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
