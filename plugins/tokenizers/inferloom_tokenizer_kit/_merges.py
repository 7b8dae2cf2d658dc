"""Listing the merges of a BPE vocabulary that ranks tokens instead, as tiktoken does."""

from collections.abc import Mapping


def derive_merges(ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """The merges of a BPE that always joins the adjacent pair that makes the lowest id."""
    merges = []
    for token in sorted(ids, key=ids.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        known = [(left, right) for left, right in halves if left in ids and right in ids]
        merges += sorted(known, key=lambda pair: (ids[pair[0]], ids[pair[1]]))
    return merges
