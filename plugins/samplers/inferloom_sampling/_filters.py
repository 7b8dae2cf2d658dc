"""Truncation samplers: they drop tokens before the draw, and leave the other logits unchanged."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom.arrays import Floats
from inferloom.sampling import largest
from inferloom_sampling._mass import nucleus
from inferloom_sampling._shared import LARGEST_FACTOR, ShallowSampler, drop_banned, keep_best

# Tail-free sampling skips probabilities below this share of the highest. Their second differences
# add up to less than twice this, so they hardly move the cut.
_NEGLIGIBLE = 1e-7

_MIN_KEEP = Option(
    name="min_keep",
    help="The fewest tokens that a filter other than top-k may leave.",
    type=int,
    default=0,
    minimum=0,
)


class TopK(ShallowSampler):
    keeps_best: int

    def __init__(self, count: int):
        self.keeps_best = count

    def apply(self, logits: Logits) -> None:
        keep_best(logits, self.keeps_best)


@attrs.define
class _Filter(ShallowSampler):
    limit: float
    min_keep: int

    def _keep(self, logits: Logits, chosen: NDArray[np.intp], scores: Floats) -> None:
        logits.keep(chosen if len(chosen) >= self.min_keep else largest(scores, self.min_keep))

    def _keep_at_least(self, logits: Logits, threshold: float) -> None:
        self._keep(logits, np.flatnonzero(logits.values >= threshold), logits.values)


class TopNSigma(_Filter):
    def apply(self, logits: Logits) -> None:
        drop_banned(logits)
        deviation = logits.values.std(dtype=np.float64)
        self._keep_at_least(logits, logits.values.max() - self.limit * deviation)


class TailFree(_Filter):
    def apply(self, logits: Logits) -> None:
        drop_banned(logits)
        weights = np.exp(logits.values - logits.values.max())
        count = min(int(np.count_nonzero(weights > _NEGLIGIBLE)) + 2, len(weights))
        head = np.sort(np.partition(weights, -count)[-count:])[::-1]
        curvature = np.abs(np.diff(head.astype(np.float64), 2)).cumsum()
        if len(curvature) > 1 and curvature[-1] > 0:
            cut = int(np.searchsorted(curvature, self.limit * curvature[-1], side="right"))
            keep_best(logits, max(cut, self.min_keep))


class Typical(_Filter):
    def apply(self, logits: Logits) -> None:
        drop_banned(logits)
        probabilities = logits.probabilities()
        # |surprise - entropy| equals |logit - expected logit|, which needs no logarithm.
        shifted = logits.values - logits.values.max()
        distances = np.abs(shifted - (probabilities * shifted).sum())
        above_limit = math.nextafter(self.limit, 2)
        self._keep(logits, nucleus(distances, probabilities, above_limit), -distances)


class TopP(_Filter):
    def apply(self, logits: Logits) -> None:
        gaps = logits.values.max() - logits.values
        chosen = nucleus(gaps, logits.probabilities(), self.limit)
        self._keep(logits, chosen, logits.values)


class MinP(_Filter):
    def apply(self, logits: Logits) -> None:
        self._keep_at_least(logits, logits.values.max() + math.log(self.limit))


@attrs.define
class Xtc(_Filter):
    """Exclude top choices: at random, drop all tokens that reach the limit but the least likely."""

    probability: float
    random: Callable[[], float]

    def apply(self, logits: Logits) -> None:
        if self.random() >= self.probability:
            return
        drop_banned(logits)
        kept = logits.probabilities() < self.limit
        likely = np.flatnonzero(~kept)
        if len(likely) > 1 and len(logits) - len(likely) + 1 >= self.min_keep:
            kept[likely[logits.values[likely].argmin()]] = True
            logits.keep(kept)


def _create_top_k(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    return TopK(options["top_k"]) if options["top_k"] > 0 else None


def _create_xtc(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    if options["xtc_probability"] == 0 or options["xtc_threshold"] > 0.5:
        return None
    return Xtc(
        options["xtc_threshold"], _min_keep(options), options["xtc_probability"], context.random
    )


def _min_keep(options: Mapping[str, Any]) -> int:
    return max(1, int(options["min_keep"]))


def _filter_kind(
    name: str, order: int, sampler: type[_Filter], is_on: Callable[[float], bool], option: Option
) -> SamplerKind:
    """A filter whose limit is this option."""

    def create(values: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
        limit = values[option.name]
        return sampler(limit, _min_keep(values)) if is_on(limit) else None

    options = (option, _MIN_KEEP)
    return SamplerKind(name=name, order=order, shapes_draw=True, create=create, options=options)


def _fraction_option(name: str, default: float, help: str, *flags: str) -> Option:
    return Option(
        name=name, help=help, type=float, default=default, minimum=0, maximum=1, flags=flags
    )


KINDS = (
    _filter_kind(
        "top_n_sigma",
        300,
        TopNSigma,
        lambda n: n > 0,
        Option(
            name="top_n_sigma",
            help="Keep logits within this many standard deviations of the best; 0 or less is off.",
            type=float,
            default=-1.0,
            maximum=LARGEST_FACTOR,
            flags=("--top-nsigma",),
        ),
    ),
    SamplerKind(
        name="top_k",
        order=400,
        shapes_draw=True,
        create=_create_top_k,
        options=(
            Option(
                name="top_k",
                help="Keep this many of the likeliest tokens; 0 or less is off.",
                type=int,
                default=40,
            ),
        ),
    ),
    _filter_kind(
        "tfs_z",
        500,
        TailFree,
        lambda z: z < 1,
        _fraction_option(
            "tfs_z", 1.0, "Tail-free sampling: the share of curvature kept; 1 is off.", "--tfs"
        ),
    ),
    _filter_kind(
        "typ_p",
        600,
        Typical,
        lambda p: p < 1,
        _fraction_option(
            "typical_p", 1.0, "Keep this much of the most typical mass; 1 is off.", "--typical"
        ),
    ),
    _filter_kind(
        "top_p",
        700,
        TopP,
        lambda p: p < 1,
        _fraction_option(
            "top_p", 0.95, "Keep the likeliest tokens up to this much probability; 1 is off."
        ),
    ),
    _filter_kind(
        "min_p",
        800,
        MinP,
        lambda p: p > 0,
        _fraction_option(
            "min_p", 0.05, "Keep tokens with this share of the best one's chance; 0 is off."
        ),
    ),
    SamplerKind(
        name="xtc",
        order=900,
        shapes_draw=True,
        create=_create_xtc,
        options=(
            _fraction_option(
                "xtc_probability", 0.0, "How often to exclude the top choices; 0 is off."
            ),
            _fraction_option(
                "xtc_threshold", 0.1, "The probability from which a token is a top choice."
            ),
            _MIN_KEEP,
        ),
    ),
)
