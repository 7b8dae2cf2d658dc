"""What a loader plugin registers, and what it is given."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._checkpoint.fingerprint import SourceFile, fingerprint, source_files
from inferloom.tensor import WeightType

__all__ = [
    "LoadRequest",
    "Loader",
    "Progress",
    "Quantization",
    "SourceFile",
    "fingerprint",
    "source_files",
]

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the bytes done so far, and their total."""


@attrs.frozen(kw_only=True)
class LoadRequest:
    source: str

    weight_types: Mapping[str, WeightType]
    """All that are installed, by name."""

    open: Callable[[str], Checkpoint]
    """Hands another source, such as a finished download, to whichever loader takes it."""

    progress: Progress | None = None

    vocabulary_only: bool = False
    """Only the tokenizer is wanted, so weights need not be fetched or present."""

    adapter_only: bool = False
    """A LoRA adapter is wanted. Its checkpoint has GGUF's keys for one, and `X.lora_a` and
    `X.lora_b` for each matrix `X`. Without `general.architecture`, those are a folder's names."""

    revision: str | None = None
    """The commit, branch or tag to take. Only a loader that `has_revisions` is given one."""

    check: Callable[[str], None] = lambda source: None
    """Raises `UnsupportedModel` if settings already rule a model out, so that no weights need be
    fetched. It takes a folder without them, or the start of a GGUF file."""


@attrs.frozen(kw_only=True)
class Loader:
    name: str

    description: str
    """What it takes, to complete "A source is ...", such as "a GGUF file"."""

    accepts: Callable[[str], bool]
    load: Callable[[LoadRequest], Checkpoint]

    priority: int = 0
    """Loaders with a higher one are asked first."""

    has_revisions: bool = False
    """Whether it obeys `LoadRequest.revision`."""


def _upper(name: str) -> str:
    return name.upper()


@attrs.frozen(kw_only=True)
class Quantization:
    """A value of `quantize=`: a recipe that gives each tensor a type."""

    name: str = attrs.field(converter=_upper)

    apply: Callable[[Checkpoint], Checkpoint]
    """Returns a lazy view of a checkpoint that has GGUF's names."""
