"""A change to a matrix, as the product of two thin ones, and those that an adapter's file holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._checkpoint.config import Config
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput, ModelFileError, UnsupportedModel

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
MAX_RANK = 1024


class LowRank(NamedTuple):
    """The change is `up @ down`. For a stack of matrices, both have a leading axis."""

    up: Floats
    down: Floats

    @property
    def rank(self) -> int:
        return int(self.up.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.up.shape[:-1], self.down.shape[-1])

    def padded(self, rank: int) -> "LowRank":
        stack, more = [(0, 0)] * (self.up.ndim - 2), (0, rank - self.rank)
        up, down = (
            np.pad(self.up, [*stack, (0, 0), more]),
            np.pad(self.down, [*stack, more, (0, 0)]),
        )
        return LowRank(up, down)


def summed(parts: Sequence[LowRank]) -> LowRank:
    ups, downs = zip(*parts, strict=True)
    return LowRank(np.concatenate(ups, axis=-1), np.concatenate(downs, axis=-2))


def is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.metadata.get("general.type") == "adapter"


def settings_of(adapter: Checkpoint) -> Config:
    return Config(source=adapter.source, values=adapter.metadata, prefix="adapter.")


def read_changes(adapter: Checkpoint) -> dict[str, LowRank]:
    """By the name of the matrix that each changes, with the adapter's scale applied."""
    if not is_adapter(adapter):
        raise InvalidInput(f"{adapter.source} is no LoRA adapter: it is a whole model.")
    c = settings_of(adapter)
    c.choice("type", ["lora"])
    if "alora.invocation_tokens" in c:
        raise c.unsupported("alora.invocation_tokens", "an adapter acts on every token")
    for name in adapter.tensors:
        if not name.endswith((".lora_a", ".lora_b")):
            raise UnsupportedModel(
                f"{adapter.source} holds {name!r:.80}, which is no LoRA matrix. Running without it "
                "would give wrong answers."
            )
    names = dict.fromkeys(name.rpartition(".")[0] for name in adapter.tensors)
    if not names:
        raise ModelFileError(f"{adapter.source} holds no LoRA matrices.")
    return {name: _read_pair(adapter, name, c.number("lora.alpha", 0.0)) for name in names}


def _read_pair(adapter: Checkpoint, name: str, alpha: float) -> LowRank:
    if lacking := [x for x in (f"{name}.lora_a", f"{name}.lora_b") if x not in adapter.tensors]:
        raise ModelFileError(f"{adapter.source} lacks the tensor {lacking[0]!r:.80}.")
    down, up = (adapter.tensors[f"{name}.lora_{letter}"].to_numpy() for letter in "ab")
    if name == EMBEDDING:  # GGUF lays this pair out for a lookup
        up, down = down, up.T
    fit = up.ndim in (2, 3) and (*up.shape[:-2], up.shape[-1]) == down.shape[:-1]
    if not fit or up.shape[-1] > MAX_RANK:
        raise ModelFileError(
            f"{adapter.source} has the shapes {list(up.shape)} and {list(down.shape)} for "
            f"{name!r:.80}, which are no LoRA pair with a rank of at most {MAX_RANK:,}."
        )
    if not (np.isfinite(up).all() and np.isfinite(down).all()):
        raise ModelFileError(f"{adapter.source} has values for {name!r:.80} that are not finite.")
    return LowRank(up * np.float32(alpha / up.shape[-1] if alpha else 1), down)
