"""Drives one built-in sampler by hand, with no model."""

import numpy as np

import inferloom_sampling
from inferloom import Logits, SamplerContext
from inferloom._options.option import resolve

KINDS = {kind.name: kind for kind in inferloom_sampling.inferloom_samplers()}
OPTIONS = {option.name: option for kind in KINDS.values() for option in kind.options}


class Pieces(list):
    """As much of a tokenizer as a sampler needs."""

    def token_bytes(self, token, *, show_special=False):
        return self[token].encode()


def sampler(name, *, size=128_256, prompt=(), pieces=(), random=lambda: 0.0, **options):
    context = SamplerContext(
        tokenizer=Pieces(pieces),
        vocabulary_size=size,
        prompt=prompt,
        max_tokens=100,
        drops_leading_space=False,
        random=random,
    )
    return KINDS[name].create(resolve(OPTIONS, options), context)


def scores(one, values, left=None):
    """The logits after a sampler, with -inf for those dropped. `left` narrows the field first."""
    logits = Logits(np.array(values, np.float32))
    if left is not None:
        logits.keep(left)
    one.apply(logits)
    assert logits.values.dtype == np.float32
    result = np.full(len(values), -np.inf)
    result[logits.tokens] = logits.values
    return result


def softmax(values):
    weights = np.exp(np.asarray(values, np.float64) - np.max(values))
    return weights / weights.sum()
