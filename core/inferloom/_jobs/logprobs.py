"""Log-probabilities from a row of logits, and the error for logits that are not finite."""

import math

import numpy as np

from inferloom.arrays import Floats
from inferloom.errors import BackendError
from inferloom.results import TokenLogprob
from inferloom.sampling import largest


def broken_logits() -> BackendError:
    return BackendError(
        "The model's output is not finite. Its weights may be damaged, or its keys and values may "
        "overflow the cache's type; in that case cache_type_k='f32' and cache_type_v='f32' help."
    )


def log_softmax(values: Floats) -> Floats:
    best = values.max()
    if not math.isfinite(best):
        raise broken_logits()
    shifted: Floats = values - best
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def token_logprob(logprobs: Floats, token: int, top_count: int) -> TokenLogprob:
    pairs: tuple[tuple[int, float], ...] = ()
    if top_count:
        top = largest(logprobs, top_count)
        pairs = tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True))
    return TokenLogprob(token=token, logprob=float(logprobs[token]), top=pairs)
