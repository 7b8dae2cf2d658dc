"""A figure with the conditions under which it was measured, as a record and as lines."""

from typing import Any

import attrs

from inferloom_perplexity._estimate import ChunkLoss
from inferloom_perplexity._protocol import Chunks


@attrs.frozen(kw_only=True)
class Conditions:
    """How a figure was measured. Figures compare only where all of this is the same."""

    protocol: str
    context: int
    stride: int | None
    bos_token: int | None
    seed: int | None
    chunks: int
    total_chunks: int
    tokens_scored: int
    text_tokens: int
    text_sha256: str
    normalized: tuple[str, ...]

    @staticmethod
    def values(chunks: Chunks, losses: list[ChunkLoss]) -> dict[str, Any]:
        return chunks.method.settings | {
            "bos_token": chunks.bos_token,
            "chunks": len(losses),
            "total_chunks": chunks.total,
            "tokens_scored": sum(loss.tokens for loss in losses),
            "text_tokens": chunks.text.count,
            "text_sha256": chunks.text.sha256,
            "normalized": chunks.text.normalized,
        }


@attrs.frozen(kw_only=True)
class Report(Conditions):
    perplexity: float
    standard_error: float
    interval: tuple[float, float] | None
    precision_reached: bool | None
    model: str
    backend: str
    cache_type_k: str
    cache_type_v: str
    chunk_losses: list[ChunkLoss] = attrs.field(repr=False)


def span(interval: tuple[float, float], form: str) -> str:
    return f"{interval[0]:{form}} to {interval[1]:{form}}"


def condition_lines(run: Conditions) -> list[tuple[str, str]]:
    scored = {
        "llama.cpp": "the second half of each window",
        "whole": "each window from its second token",
        "stride": f"a window every {run.stride} tokens",
    }
    order = "in the text's order" if run.seed is None else f"shuffled with seed {run.seed}"
    bos = "none" if run.bos_token is None else f"token {run.bos_token} replaces each window's first"
    return [
        ("protocol", f"{run.protocol} ({scored[run.protocol]})"),
        ("context", f"{run.context:,}"),
        ("BOS", bos),
        ("chunks", f"{run.chunks:,} of {run.total_chunks:,}, {order}"),
        ("tokens scored", f"{run.tokens_scored:,} of {run.text_tokens:,}"),
        ("text SHA-256", run.text_sha256),
        ("normalized", ", ".join(run.normalized) or "nothing"),
    ]


def as_record(result: Conditions) -> dict[str, Any]:
    def plain(owner: object, field: Any, value: Any) -> Any:
        if field is not None and field.name == "chunk_losses":
            return [
                {"index": each.index, "tokens": each.tokens, "loss": each.loss} for each in value
            ]
        return value

    return attrs.asdict(result, value_serializer=plain)
