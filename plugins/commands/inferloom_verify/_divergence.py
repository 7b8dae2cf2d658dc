"""Finds the first op at which a model diverges from its reference, knowing neither's structure.

Every array that the reference computes is recorded. An op matches if its result is among them,
whatever the order of the values within a token, since layouts of heads differ. A result without
a match is either wrong or an intermediate value that the reference never forms. The results that
are computed from it tell which.
"""

import functools
from collections.abc import Collection, Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from inferloom import Value, ops
from inferloom.arrays import Floats
from inferloom_verify._taps import Tap

# Float32 rounding stays below this; the two GELUs, the closest formulas there are, lie above it.
_ROUNDING = 2e-5
# Rope multiplies the rounding of its float32 frequencies by the position.
_ROUNDING_PER_POSITION = 2.0**-24
_GROWTH_PER_OP = 10
_CANDIDATES = 12
# Beyond this error, the reference's nearest array is unrelated and naming it would mislead.
_UNRELATED = 0.3
# An unmatched result is cleared if the op that reads it has an error this many times smaller than
# the mismatch would cause. The effect on a sum is known exactly, so it needs less of a margin.
_SHRINKAGE_IN_SUM = 4
_SHRINKAGE = 30


@attrs.frozen(eq=False)
class Observation:
    """An array of the reference: `[tokens, width]`, each row sorted."""

    place: str
    rows: Floats

    @functools.cached_property
    def norms(self) -> NDArray[np.float64]:
        return _norms(self.rows)


@attrs.frozen(kw_only=True, eq=False)
class Comparison:
    """An op's result beside the reference's nearest array."""

    tap: Tap
    nearest: str | None
    norms: NDArray[np.float64]
    distances: NDArray[np.float64]

    @functools.cached_property
    def error(self) -> float:
        return _mean_ratio(self.distances, self.norms)

    def __str__(self) -> str:
        if self.tap.is_choice and self.nearest is not None:
            return (
                f"{self.tap}: for {np.count_nonzero(self.distances)} of {len(self.distances)} "
                "tokens it chooses other experts than the reference, and not by a near tie"
            )
        if self.nearest is None or self.error > _UNRELATED:
            return f"{self.tap}: the reference computes nothing like its result"
        nearest = f"the reference's nearest array, {self.nearest}"
        return f"{self.tap}: its result is off by {self.error:.1e} from {nearest}"


@attrs.frozen(kw_only=True)
class Verdict:
    divergence: Comparison | None
    """The first op that is wrong."""

    intermediates: list[Tap]
    """The results that the reference never forms."""


def judge(
    results: Mapping[Tap, Floats],
    observations: Sequence[Observation],
    *,
    length: int,
    known_intermediates: Collection[Tap] = (),
) -> Verdict:
    """Compare a run over `length` tokens, whose `results` are in running order."""
    by_width: dict[int, list[Observation]] = {}
    for observation in observations:
        by_width.setdefault(observation.rows.shape[1], []).append(observation)
    comparisons = [
        _compare(tap, rows, by_width.get(rows.shape[1], [])) for tap, rows in results.items()
    ]
    matches = _matches(comparisons, _rounding(length))
    intermediates = {*known_intermediates, *_intermediates(comparisons, matches)}
    unmatched = [each for each in comparisons if each not in matches]
    return Verdict(
        divergence=next((each for each in unmatched if each.tap not in intermediates), None),
        intermediates=[each.tap for each in unmatched if each.tap in intermediates],
    )


def most_rounding(length: int) -> float:
    """The largest error that can pass for rounding, in a run over `length` tokens."""
    return _GROWTH_PER_OP * _rounding(length)


def _rounding(length: int) -> float:
    return max(_ROUNDING, length * _ROUNDING_PER_POSITION)


def relative_error(actual: Floats, expected: Floats) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _compare(tap: Tap, result: Floats, candidates: Sequence[Observation]) -> Comparison:
    rows, norms, count = np.sort(result, axis=1), _norms(result), len(result)
    # A reranker keeps only its first row once attention is over.
    fitting = [each for each in candidates if len(each.rows) == count or count == 1]
    fitting.sort(key=lambda each: float(np.abs(each.norms[:count] - norms).sum()))
    distances = [(each.place, _norms(rows - each.rows[:count])) for each in fitting[:_CANDIDATES]]
    nearest, distance = min(
        distances,
        key=lambda pair: _mean_ratio(pair[1], norms),
        default=(None, np.full(count, np.inf)),
    )
    return Comparison(tap=tap, nearest=nearest, norms=norms, distances=distance)


def _matches(comparisons: Sequence[Comparison], rounding: float) -> set[Comparison]:
    matches = set()
    built_up = 0.0
    for each in comparisons:
        if each.error <= max(rounding, _GROWTH_PER_OP * min(built_up, rounding)):
            matches.add(each)
            built_up = max(built_up, each.error)
    return matches


def _intermediates(comparisons: Sequence[Comparison], matches: set[Comparison]) -> set[Tap]:
    """The unmatched results that are not wrong, judging by the results computed from them."""
    readers: dict[Value, list[Comparison]] = {}
    # An intermediate value has no error of its own, so the later result that clears it is its
    # witness. Any other result is its own witness.
    witnesses: dict[Comparison, Comparison] = {}
    for each in reversed(comparisons):
        clearing = [
            witnesses[reader]
            for reader in readers.get(each.tap.output, [])
            if each not in matches
            and _clears(each, reader, witnesses[reader].error, witnesses[reader] in matches)
        ]
        witnesses[each] = min(clearing, key=lambda witness: witness.error, default=each)
        for value in each.tap.inputs:
            readers.setdefault(value, []).append(each)
    return {each.tap for each, witness in witnesses.items() if witness is not each}


def _clears(suspect: Comparison, reader: Comparison, later_error: float, is_match: bool) -> bool:
    """Whether an op that reads the suspect's result comes out too well for that to be wrong."""
    op = reader.tap.op
    if isinstance(op, ops.Route) and (reader.tap.is_choice or (op.used == 1 and op.normalize)):
        return False  # ids, and a lone weight of 1, can be right although the logits are wrong
    is_term = isinstance(op, ops.Add)
    if is_match and is_term and not isinstance(suspect.tap.op, ops.Add):
        # A small term can be wrong and leave its sum within rounding. It is cleared only if the
        # sum lacks the error that the term would have brought.
        return _mean_ratio(suspect.distances, reader.norms) > _SHRINKAGE_IN_SUM * later_error
    if is_match:
        return True
    # The later result is wrong too, but its error may be far too small to come from the suspect.
    # That proves nothing for ops that can hide an error: a sum, or attention over a small one.
    if is_term or (reader.tap.attention and suspect.error <= _UNRELATED):
        return False
    return min(suspect.error, 1.0) > _SHRINKAGE * later_error


def _norms(rows: Floats) -> NDArray[np.float64]:
    # In float64, because an attention mask holds the lowest float32 there is.
    return np.asarray(np.linalg.norm(rows.astype(np.float64), axis=1))


def _mean_ratio(distances: NDArray[np.float64], norms: NDArray[np.float64]) -> float:
    with np.errstate(invalid="ignore"):
        ratio = float(np.mean(distances / np.maximum(norms, 1e-30)))
    return np.inf if np.isnan(ratio) else ratio
