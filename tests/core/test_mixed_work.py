"""Every kind of job at once, from several threads, in a cache that holds one request."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.tiny_models import tiny_llama, tiny_t5

CONTEXT = 96


def beside_unread_logits(model, prompt, count):
    slices = model.logit_slices(prompt, source=prompt if model.info.is_encoder_decoder else None)
    first, done = next(slices), model.generate(prompt, max_tokens=count, seed=2)
    return np.concatenate([first, *slices]).tobytes(), done


def abandoned_stream(model, prompt, count):
    with model.stream(prompt, max_tokens=count, seed=3, n=2) as stream:
        return next(stream).tokens


JOBS = [
    lambda model, prompt, count: model.generate(prompt, max_tokens=min(count, 8), beams=3),
    lambda model, prompt, count: model.generate(prompt, max_tokens=count, n=3, seed=1, logprobs=1),
    lambda model, prompt, count: model.generate(
        prompt, max_tokens=count, temperature=0, speculate=True
    ),
    lambda model, prompt, count: model.score(prompt, range(count)),
    lambda model, prompt, count: model.embed([prompt, prompt[:1]]).tobytes(),
    beside_unread_logits,
    abandoned_stream,
]


def run(model, number):
    draw = random.Random(number)
    prompt = [(7 * place + number % 2) % 11 for place in range(draw.randrange(1, 70))]
    return JOBS[number % len(JOBS)](model, prompt, draw.randrange(1, CONTEXT - len(prompt)))


@pytest.mark.parametrize(("make", "sides"), [(tiny_llama, 1), (tiny_t5, 2)])
def test_each_job_gets_the_bits_that_it_gets_alone(load, becomes_idle, make, sides):
    settings = {"backend": "cpu", "threads": 1, "context": CONTEXT}
    roomy = load(make(), **settings)
    cramped = load(make(), **settings, cache_tokens=sides * CONTEXT, step_tokens=7, parallel=3)
    numbers = range(4 * len(JOBS))

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda number: run(cramped, number), numbers))

    assert together == [run(roomy, number) for number in numbers]
    assert cramped.stats.preemptions > 0
    assert becomes_idle(cramped)
