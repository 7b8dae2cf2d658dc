"""The result of a comparison."""

import os

import attrs
import numpy as np

from inferloom_perplexity._candidates import Variant
from inferloom_perplexity._estimate import ChunkLoss, ChunkMean, Tally, exp
from inferloom_perplexity._identity import model_settings
from inferloom_perplexity._plot import Series, draw
from inferloom_perplexity._report import Conditions
from inferloom_perplexity._saved_logits import Divergence
from inferloom_perplexity._worker import Cost

PERCENTILES = ("1", "10", "50", "90", "99", "99.9", "100")


@attrs.frozen(kw_only=True)
class Row(Cost):
    """One model. The base has a row too, with no difference or divergence from itself."""

    name: str
    source: str
    quantize: str | None
    cache_type_k: str
    cache_type_v: str
    perplexity: float
    standard_error: float
    difference: float
    difference_interval: tuple[float, float] | None
    kl_mean: float
    kl_percentiles: dict[str, float]
    top_token_agreement: float
    chunk_losses: list[ChunkLoss] = attrs.field(repr=False)

    tensor_types: dict[str, int] = attrs.field(factory=dict)
    """How many tensors have each type. A recipe gives others where rows do not suit its own."""


@attrs.frozen(kw_only=True)
class Comparison(Conditions):
    rows: list[Row]
    """The base first."""

    def best_within(self, memory_bytes: float) -> Row | None:
        """Of the models whose peak memory fits, the one that is closest to the base."""
        fitting = [row for row in self.rows if row.peak_memory_bytes <= memory_bytes]
        return min(fitting, key=lambda row: row.kl_mean, default=None)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw quality against size, and the running estimates, into a PNG, SVG or PDF file."""
        draw([_series(row) for row in self.rows], self.context, path)


def _series(row: Row) -> Series:
    totals = np.cumsum([loss.total for loss in row.chunk_losses])
    tokens = np.cumsum([loss.tokens for loss in row.chunk_losses])
    return Series(
        name=row.name,
        mebibytes=row.weight_bytes / 2**20,
        kl_mean=row.kl_mean,
        running_perplexity=np.exp(totals / tokens).tolist(),
    )


def make_row(
    variant: Variant,
    cost: Cost,
    losses: list[ChunkLoss],
    base_losses: list[ChunkLoss],
    divergences: list[Divergence] | None,
    tensor_types: dict[str, int],
) -> Row:
    tally, base, paired = Tally(len(losses), None), ChunkMean(), ChunkMean()
    for loss, base_loss in zip(losses, base_losses, strict=True):
        tally.add(loss)
        base.add(base_loss.total, loss.tokens)
        paired.add(loss.total - base_loss.total, loss.tokens)

    def difference(added_loss: float) -> float:
        return exp(base.mean + added_loss) - exp(base.mean)

    # No finite-population correction: the question is about such text, not just these chunks.
    mean, margin = paired.mean, paired.margin()
    interval = None if margin is None else (difference(mean - margin), difference(mean + margin))
    kl, same_top = np.zeros(1), base.tokens
    if divergences is not None:
        kl = np.concatenate([each.kl for each in divergences], dtype=np.float64)
        same_top = sum(each.same_top for each in divergences)
    return Row(
        **model_settings(variant.load_options) | attrs.asdict(cost),
        name=variant.name,
        source=variant.source,
        perplexity=tally.estimate.perplexity,
        standard_error=tally.estimate.standard_error,
        difference=difference(mean),
        difference_interval=interval,
        kl_mean=float(kl.mean()),
        kl_percentiles={at: float(np.percentile(kl, float(at))) for at in PERCENTILES},
        top_token_agreement=same_top / base.tokens,
        chunk_losses=losses,
        tensor_types=tensor_types,
    )
