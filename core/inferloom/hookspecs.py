"""The hooks. Each only registers things, so pluggy stays out of every hot loop."""

from collections.abc import Iterable

import pluggy

from inferloom._graph.architecture import Architecture
from inferloom.backend import Backend
from inferloom.cluster import Cluster
from inferloom.command import Command
from inferloom.drafts import DrafterKind
from inferloom.loader import Loader, Quantization
from inferloom.ops import Kernel, Op
from inferloom.replies import ReplyFormat
from inferloom.sampling import SamplerKind
from inferloom.tensor import WeightType
from inferloom.tokenizer import TokenizerKind

__all__ = [
    "inferloom_architectures",
    "inferloom_backends",
    "inferloom_clusters",
    "inferloom_commands",
    "inferloom_drafters",
    "inferloom_loaders",
    "inferloom_ops",
    "inferloom_reply_formats",
    "inferloom_samplers",
    "inferloom_tokenizers",
    "inferloom_weight_types",
]

hookspec = pluggy.HookspecMarker("inferloom")
hookimpl = pluggy.HookimplMarker("inferloom")


@hookspec
def inferloom_architectures() -> Iterable[Architecture]:
    """Model families."""


@hookspec
def inferloom_backends() -> Iterable[Backend]:
    """Ways to run a graph."""


@hookspec
def inferloom_clusters() -> Iterable[Cluster]:
    """Ways to run a command on many machines."""


@hookspec
def inferloom_commands() -> Iterable[Command]:
    """Subcommands of `inferloom`."""


@hookspec
def inferloom_drafters() -> Iterable[DrafterKind]:
    """Ways to guess an answer's next tokens."""


@hookspec
def inferloom_loaders() -> Iterable[Loader]:
    """Kinds of source."""


@hookspec
def inferloom_ops() -> Iterable[Op | Kernel]:
    """New ops, and faster kernels for them on one backend."""


@hookspec
def inferloom_reply_formats() -> Iterable[ReplyFormat]:
    """How families write their thoughts and their tool calls."""


@hookspec
def inferloom_samplers() -> Iterable[SamplerKind]:
    """Steps between logits and a token, with their options."""


@hookspec
def inferloom_tokenizers() -> Iterable[TokenizerKind]:
    """Kinds of tokenizer."""


@hookspec
def inferloom_weight_types() -> Iterable[WeightType | Quantization]:
    """Ways to store weights, and recipes for `quantize=`."""
