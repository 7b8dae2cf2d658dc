"""What the plugins have registered, by kind and name."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from inferloom._graph.architecture import Architecture
from inferloom._options.generation import declared_options
from inferloom._options.option import Option
from inferloom.backend import Backend
from inferloom.cluster import Cluster
from inferloom.drafts import DrafterKind
from inferloom.errors import InferloomError, PluginError, suggest
from inferloom.loader import Loader, Quantization
from inferloom.ops import Kernel, Op
from inferloom.replies import ReplyFormat
from inferloom.sampling import SamplerKind
from inferloom.tensor import WeightType
from inferloom.tokenizer import TokenizerKind

if TYPE_CHECKING:
    import click

Record = TypeVar("Record")


# Defined here to avoid an import cycle: `Command` and `Registry` refer to each other.
@attrs.frozen(kw_only=True)
class Command:
    name: str

    summary: str
    """One line for the list of commands."""

    build: Callable[["Registry"], "click.Command"]
    """Called only when the command is used, so heavy imports belong inside it."""


@attrs.frozen(kw_only=True)
class Plugin:
    name: str
    origin: str
    """The distribution and its version, or the file."""
    records: tuple[Any, ...] = ()
    error: str | None = None

    precedence: int = 0
    """Where plugins claim the same thing, the highest wins."""


class Catalog(Mapping[str, Record]):
    """The records of one kind by name, those of the highest precedence first.

    A name that two plugins of equal precedence claim is disputed, and fails only when it is used.
    """

    def __init__(self, noun: str, kind: type[Record], plugins: Sequence[Plugin]):
        self.noun = noun
        self._claims: dict[str, list[tuple[Plugin, Record]]] = {}
        self._broken = [plugin.name for plugin in plugins if plugin.error]
        for plugin in sorted(plugins, key=lambda plugin: -plugin.precedence):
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
        claims = self._best_claims(name)
        if len(claims) > 1:
            rivals = " and ".join(f"{plugin.name} ({plugin.origin})" for plugin, _ in claims)
            raise PluginError(
                f"The {self.noun} {name!r} is claimed by {rivals}. Remove or rename one of them."
            )
        return claims[0][1]

    def claims(self) -> list[Record]:
        """Every record that no other replaces, those with a disputed name included."""
        return [record for name in self for _, record in self._best_claims(name)]

    def tiers(self) -> list[list[Record]]:
        """`claims`, in one list for each precedence."""
        ranked = [claim for name in self for claim in self._best_claims(name)]
        groups = itertools.groupby(ranked, lambda claim: claim[0].precedence)
        return [[record for _, record in group] for _, group in groups]

    def claimants(self, name: str) -> list[Plugin]:
        """The plugins that claim a name, the winner first."""
        return [plugin for plugin, _ in self._claims[name]]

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

    def _best_claims(self, name: str) -> list[tuple[Plugin, Record]]:
        claims = self._claims[name]
        return [claim for claim in claims if claim[0].precedence == claims[0][0].precedence]


class Registry:
    """`extras` is what was given besides the installed plugins, to pass on as `plugins=`."""

    def __init__(self, plugins: Iterable[Plugin], extras: tuple[object, ...] = ()):
        self.plugins = tuple(plugins)
        self.extras = extras
        self.architectures = Catalog("architecture", Architecture, self.plugins)
        self.backends = Catalog("backend", Backend, self.plugins)
        self.clusters = Catalog("cluster", Cluster, self.plugins)
        self.commands = Catalog("command", Command, self.plugins)
        self.drafters = Catalog("drafter", DrafterKind, self.plugins)
        self.kernels = Catalog("kernel", Kernel, self.plugins)
        self.loaders = Catalog("loader", Loader, self.plugins)
        self.ops = Catalog("op", Op, self.plugins)
        self.quantizations = Catalog("quantization", Quantization, self.plugins)
        self.reply_formats = Catalog("reply format", ReplyFormat, self.plugins)
        self.samplers = Catalog("sampler", SamplerKind, self.plugins)
        self.tokenizers = Catalog("tokenizer", TokenizerKind, self.plugins)
        self.weight_types = Catalog("weight type", WeightType, self.plugins)

    @functools.cached_property
    def options(self) -> Mapping[str, Option]:
        """The generation options: the core's and those of every sampler."""
        samplers = self.samplers
        ranked = ((samplers.claimants(name)[0].precedence, kind) for name, kind in samplers.items())
        return declared_options(ranked)
