"""How long an input has to be for a wrong attention window to show."""

from collections.abc import Collection

import attrs

from inferloom_verify._samples import SHORT_LENGTH, Kind

# A decoder runs in steps over its KV cache. Any other model runs whole, and transformers then holds
# tokens x tokens scores for every head.
_LONGEST_IN_STEPS = 8192
_LONGEST_WHOLE = 2048


@attrs.frozen(kw_only=True)
class Reach:
    length: int | None
    """Past the longest window that can be reached; None if no such input is needed."""

    unreached: list[int]
    limit: int


def reach(windows: Collection[int], kind: Kind, context: int) -> Reach:
    limit = _LONGEST_IN_STEPS if kind == "decoder" else _LONGEST_WHOLE
    # A window as long as the context hides nothing.
    effective = sorted({window for window in windows if window < context})
    reached = [window for window in effective if window <= limit]
    length = None
    if reached and context > SHORT_LENGTH:
        # An odd length is seldom the size of another axis.
        length = min((reached[-1] + SHORT_LENGTH) | 1, context)
    return Reach(length=length, unreached=effective[len(reached) :], limit=limit)
