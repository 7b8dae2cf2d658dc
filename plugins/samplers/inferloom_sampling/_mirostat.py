"""Mirostat 1 and 2: filters that steer the text's mean surprise, in bits, towards a target."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom.arrays import Floats
from inferloom.sampling import largest
from inferloom_sampling._shared import LARGEST_FACTOR, ShallowSampler, drop_banned, keep_best

_RANKS_FITTED = 100


@attrs.define
class _Mirostat(ShallowSampler, abc.ABC):
    target: float
    rate: float
    max_surprise: float
    _candidates: tuple[NDArray[np.intp], Floats] | None = attrs.field(default=None, init=False)

    def apply(self, logits: Logits) -> None:
        drop_banned(logits)
        self._truncate(logits)
        self._candidates = logits.tokens, _surprises(logits)

    def accept(self, token: int) -> None:
        # A forced token comes with no `apply` before it, and must not move the limit.
        if self._candidates is not None:
            tokens, surprises = self._candidates
            surprise = float(surprises[np.searchsorted(tokens, token)])
            self.max_surprise -= self.rate * (surprise - self.target)
            self._candidates = None

    @abc.abstractmethod
    def _truncate(self, logits: Logits) -> None: ...


@attrs.define
class Mirostat1(_Mirostat):
    """Fits Zipf's law to the likeliest tokens, and takes a top-k from that."""

    vocabulary_size: int

    def _truncate(self, logits: Logits) -> None:
        best = logits.values[largest(logits.values, _RANKS_FITTED)].astype(np.float64)
        if best[0] == best[-1]:
            return
        log_rank_ratios = np.log1p(1 / np.arange(1, len(best)))
        exponent = float(-np.diff(best) @ log_rank_ratios / (log_rank_ratios @ log_rank_ratios))
        excess, log_size = exponent - 1, math.log(self.vocabulary_size)
        scale = excess / -math.expm1(-excess * log_size) if excess else 1 / log_size
        log_count = (math.log(scale) + self.max_surprise * math.log(2)) / exponent
        if log_count < math.log(len(logits)):
            keep_best(logits, max(1, int(math.exp(log_count))))


class Mirostat2(_Mirostat):
    def _truncate(self, logits: Logits) -> None:
        within_limit = _surprises(logits) <= self.max_surprise
        within_limit[logits.values.argmax()] = True
        logits.keep(within_limit)


def _surprises(logits: Logits) -> Floats:
    gaps = logits.values.max() - logits.values
    surprises: Floats = (gaps + np.log(np.exp(-gaps).sum())) / math.log(2)
    return surprises


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    target, rate = options["mirostat_tau"], options["mirostat_eta"]
    if options["mirostat"] == 1:
        return Mirostat1(target, rate, 2 * target, context.vocabulary_size)
    return Mirostat2(target, rate, 2 * target) if options["mirostat"] == 2 else None


KIND = SamplerKind(
    name="mirostat",
    order=1100,
    shapes_draw=True,
    replaces=(
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "tfs_z",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
    ),
    create=_create,
    options=(
        Option(
            name="mirostat",
            help="Use Mirostat 1 or 2 in place of the penalties and filters; 0 is off.",
            type=int,
            default=0,
            minimum=0,
            maximum=2,
        ),
        Option(
            name="mirostat_tau",
            help="Mirostat's target surprise, in bits a token.",
            type=float,
            default=5.0,
            minimum=0,
            maximum=LARGEST_FACTOR,
            flags=("--mirostat-ent",),
        ),
        Option(
            name="mirostat_eta",
            help="Mirostat's learning rate.",
            type=float,
            default=0.1,
            minimum=0,
            maximum=LARGEST_FACTOR,
            flags=("--mirostat-lr",),
        ),
    ),
)
