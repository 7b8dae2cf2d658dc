"""From the losses of chunks to a perplexity and its uncertainty."""

import math
import statistics
import sys
from fractions import Fraction

import attrs
import numpy as np
from numpy.typing import ArrayLike

from inferloom.errors import InvalidInput

MIN_CHUNKS = 30
"""Fewer chunks say too little about their own spread for `precision` to stop on it."""

_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)
_FIRST_T_QUANTILES = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646, 2.3060)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise InvalidInput(
            "The model rules out a token of the text, so its perplexity is infinite."
        )
    return value


@attrs.frozen(kw_only=True)
class ChunkLoss:
    """The negative log-likelihoods of one chunk's scored tokens, summed."""

    index: int
    tokens: int
    total: float = attrs.field(converter=_finite)
    total_of_squares: float = attrs.field(converter=_finite)

    @classmethod
    def of(cls, index: int, logprobs: ArrayLike) -> "ChunkLoss":
        losses = -np.asarray(logprobs, np.float64)
        total, squares = math.fsum(losses), math.fsum(losses**2)
        return cls(index=index, tokens=len(losses), total=total, total_of_squares=squares)

    @property
    def loss(self) -> float:
        return self.total / self.tokens


@attrs.frozen(kw_only=True)
class Estimate:
    """The figure after `chunks` chunks, of about `expected_chunks` that the run will take."""

    perplexity: float
    standard_error: float
    interval: tuple[float, float] | None
    chunks: int
    expected_chunks: int


class ChunkMean:
    """A mean over tokens, whose uncertainty takes chunks as the unit: a chunk's tokens are alike.

    Chunks may differ in size, so this is the ratio estimator of a cluster sample.
    """

    def __init__(self) -> None:
        self.chunks = self.tokens = 0
        self._total = Fraction()  # exact, so that the order of the chunks cannot show in the mean
        self._total_by_total = self._total_by_tokens = self._tokens_by_tokens = 0.0

    def add(self, total: float, tokens: int) -> None:
        self.chunks += 1
        self.tokens += tokens
        self._total += Fraction(total)
        self._total_by_total += total * total
        self._total_by_tokens += total * tokens
        self._tokens_by_tokens += tokens * tokens

    @property
    def mean(self) -> float:
        return float(self._total) / self.tokens

    def margin(self, population: float = math.inf) -> float | None:
        """Half the 95% interval for the mean over `population` chunks; None from a single one."""
        if self.chunks == population:
            return 0.0
        if self.chunks < 2:
            return None
        mean = self.mean
        scatter = (
            self._total_by_total
            - 2 * mean * self._total_by_tokens
            + mean**2 * self._tokens_by_tokens
        )
        variance = max(scatter, 0.0) * self.chunks / (self.chunks - 1) / self.tokens**2
        return t_quantile(self.chunks - 1) * math.sqrt(variance * (1 - self.chunks / population))


class Tally:
    """A run so far. `population` is the text's number of chunks, if they come in random order."""

    def __init__(self, planned: int, population: int | None, precision: float | None = None):
        self._planned, self._population = planned, population
        self._wanted_margin = None if precision is None else math.log1p(precision)
        self._mean = ChunkMean()
        self._squares = Fraction()
        self.losses: list[ChunkLoss] = []

    def add(self, loss: ChunkLoss) -> None:
        self.losses.append(loss)
        self._mean.add(loss.total, loss.tokens)
        self._squares += Fraction(loss.total_of_squares)

    @property
    def is_precise(self) -> bool:
        if self._wanted_margin is None or len(self.losses) < MIN_CHUNKS:
            return False
        margin = self._margin
        return margin is not None and margin <= self._wanted_margin

    @property
    def estimate(self) -> Estimate:
        mean, tokens, margin = self._mean.mean, self._mean.tokens, self._margin
        variance = max(float(self._squares) / tokens - mean**2, 0.0)
        return Estimate(
            perplexity=exp(mean),
            standard_error=exp(mean) * math.sqrt(variance / max(tokens - 1, 1)),
            interval=None if margin is None else (exp(mean - margin), exp(mean + margin)),
            chunks=len(self.losses),
            expected_chunks=self._expected_chunks(margin),
        )

    @property
    def _margin(self) -> float | None:
        return None if self._population is None else self._mean.margin(self._population)

    def _expected_chunks(self, margin: float | None) -> int:
        done = len(self.losses)
        if self.is_precise:
            return done
        if not (margin and self._wanted_margin and self._population):
            return self._planned
        # A margin's square is proportional to 1/chunks - 1/population.
        gap = (1 / done - 1 / self._population) * (self._wanted_margin / margin) ** 2
        return min(max(math.ceil(1 / (gap + 1 / self._population)), MIN_CHUNKS), self._planned)


def exp(loss: float) -> float:
    """A broken model's loss may be too large for `math.exp`."""
    return math.exp(loss) if loss < math.log(sys.float_info.max) else math.inf


def t_quantile(degrees: int) -> float:
    """Student's t at 97.5%: from a table, and then by the Cornish-Fisher series."""
    if degrees <= len(_FIRST_T_QUANTILES):
        return _FIRST_T_QUANTILES[degrees - 1]
    z = _NORMAL_QUANTILE
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return float(sum(term / degrees**power for power, term in enumerate(terms)))
