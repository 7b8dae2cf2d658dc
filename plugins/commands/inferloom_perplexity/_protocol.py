"""Which windows of a text are run, which of their tokens are scored, and in what order."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from inferloom import Option, Tokenizer
from inferloom.errors import InvalidInput
from inferloom_perplexity._text import TokenizedText

DEFAULT_CONTEXT = 512
MIN_CONTEXT = 3
PROTOCOLS = ("llama.cpp", "whole", "stride")

_CONTEXT = Option(name="context", help="Tokens in a window.", type=int, minimum=MIN_CONTEXT)
_CHUNKS = Option(name="chunks", help="The most windows to run.", type=int, minimum=1)
_STRIDE = Option(name="stride", help="Tokens from a window to the next.", type=int, minimum=1)
_SEED = Option(name="seed", help="Decides the order of shuffled windows.", type=int, minimum=0)


@attrs.frozen
class Chunk:
    """A window of the text, run from an empty KV cache. `ids[first_scored:]` are scored."""

    index: int
    ids: list[int]
    first_scored: int

    @property
    def scored(self) -> list[int]:
        return self.ids[self.first_scored :]


@attrs.frozen(kw_only=True)
class Method:
    """A run's chunks and their order. `seed` is None for the text's own order."""

    protocol: str
    context: int
    stride: int | None
    seed: int | None
    most_chunks: int | None

    @property
    def settings(self) -> dict[str, Any]:
        """For reports and journals. Without `most_chunks`, so that a resumed run may go further."""
        return attrs.asdict(self, filter=attrs.filters.exclude("most_chunks"))

    @classmethod
    def checked(
        cls,
        context: int,
        protocol: str | None,
        stride: int | None,
        chunks: int | None,
        shuffle: bool,
        seed: int | None,
    ) -> "Method":
        context = _CONTEXT.checked(context)
        most = None if chunks is None else _CHUNKS.checked(chunks)
        protocol = protocol or ("llama.cpp" if stride is None else "stride")
        if protocol not in PROTOCOLS:
            raise InvalidInput(f"protocol={protocol!r} is not one of {', '.join(PROTOCOLS)}.")
        if (protocol == "stride") != (stride is not None):
            raise InvalidInput("The protocol 'stride' needs a stride, and no other takes one.")
        if stride is not None:
            stride = attrs.evolve(_STRIDE, maximum=context - 1).checked(stride)
        if shuffle:
            seed = 0 if seed is None else _SEED.checked(seed)
        elif seed is not None:
            raise InvalidInput("A seed has no effect unless the chunks are shuffled.")
        return cls(protocol=protocol, context=context, stride=stride, seed=seed, most_chunks=most)


class Chunks:
    """A text as a method cuts it. `order` has the indices of those to run, out of `total`."""

    def __init__(self, text: TokenizedText, tokenizer: Tokenizer, method: Method):
        self.text, self.method = text, method
        self.bos_token = next(iter(tokenizer.prefix_tokens), None)
        context = method.context
        needed = 2 * context if method.protocol == "llama.cpp" else context
        if text.count < needed:
            raise InvalidInput(
                f"{text.name} is too short: it has {text.count:,} tokens, and the protocol "
                f"{method.protocol!r} needs {needed:,} at a context of {context:,}. "
                "Give a longer text or a smaller context."
            )
        if method.stride is None:
            self.total = text.count // context
        else:
            self.total = 1 + -(-(text.count - context) // method.stride)
        order = range(self.total) if method.seed is None else shuffled(self.total, method.seed)
        self.order = order[: method.most_chunks]

    def __getitem__(self, index: int) -> Chunk:
        context, stride = self.method.context, self.method.stride
        start = index * (stride or context)
        ids = self.text.ids(start, start + context)
        if self.bos_token is not None:
            ids[0] = self.bos_token
        if self.method.protocol == "llama.cpp":
            return Chunk(index, ids, context // 2 + 1)
        return Chunk(index, ids, context - stride if stride and index else 1)


def shuffled(count: int, seed: int) -> Sequence[int]:
    # Checkpoints rely on this order, and NumPy promises only its raw streams to stay the same.
    return list(np.random.PCG64(seed).random_raw(count).argsort(kind="stable").tolist())
