"""Reads many strings at once. A vocabulary with its merges can be half a million of them."""

import numpy as np

_LENGTH_BYTES = 8


def leading_strings(data: bytes, limit: int) -> tuple[list[str], int]:
    """Decode up to `limit` strings, each after its length, and say how many bytes they took.

    The high bytes of a length are zero, so a text probably starts at each nonzero byte after two
    zeros. A guess is confirmed if its length field starts where the text before it ends. A text
    that is empty or holds a NUL defeats this, and the caller must read it the slow way.
    """
    raw = np.frombuffer(data, np.uint8)
    if len(raw) <= _LENGTH_BYTES:
        return [], 0
    zero = raw == 0
    follows_two_zeros = zero[_LENGTH_BYTES - 2 : -2] & zero[_LENGTH_BYTES - 1 : -1]
    starts = np.flatnonzero(follows_two_zeros & ~zero[_LENGTH_BYTES:])[:limit]
    length_at = np.ndarray(len(raw) - _LENGTH_BYTES, "<u8", data, strides=(1,))
    ends = starts + _LENGTH_BYTES + np.minimum(length_at[starts], len(raw)).astype(np.intp)
    confirmed = (starts == np.append(0, ends)[:-1]) & (ends <= len(raw))
    count = int(np.append(confirmed, False).argmin())
    if not count:
        return [], 0

    # The last byte of each length is a zero, which is kept as the separator.
    size = int(ends[count - 1])
    kept = np.ones(size, np.bool_)
    for offset in range(_LENGTH_BYTES - 1):
        kept[starts[:count] + offset] = False
    strings = raw[:size][kept][1:].tobytes().decode("utf-8", "surrogateescape").split("\0")
    return (strings, size) if len(strings) == count else ([], 0)
