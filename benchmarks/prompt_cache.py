"""`cache_dir`: the first token after a restart, and what writing costs a stream beside it."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import inferloom
from harness import Row, median_pair, print_rows, wanted
from llama_models import model_file

PROMPT_TOKENS, ANSWER_TOKENS = 4096, 128
PEER = "no cache_dir"


def random_prompt(length, seed):
    return np.random.default_rng(seed).integers(1000, 30_000, length).tolist()


@contextlib.contextmanager
def started(options, folder):
    path = model_file(options, "1B", "Q4_K_M")
    with inferloom.load(path, threads=options.threads, cache_dir=folder) as model:
        yield model


def first_token(options, folder):
    """The seconds from the request to its first token, and that token's log-probability."""
    with started(options, folder) as model:
        began = time.perf_counter()
        done = model.generate(random_prompt(PROMPT_TOKENS, 0), max_tokens=1, seed=0, logprobs=0)
        return time.perf_counter() - began, done.logprobs


def drop_from_page_cache(folder):
    for path in Path(folder).rglob("*.page"):
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(options):
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        computed, expected = first_token(options, None)
        first_token(options, folder)
        drop_from_page_cache(folder)
        restored, found = first_token(options, folder)
    assert found == expected
    return restored, computed


def decode_speed(options, folder):
    """Of an answer that starts as the pages of a prompt of 1,024 tokens wait to be written."""
    greedy = {"temperature": 0, "ignore_eos": True, "speculate": False}
    with started(options, folder) as model:
        long = model.prepare(random_prompt(1024, 1), max_tokens=1)
        short = model.prepare(random_prompt(8, 2), max_tokens=ANSWER_TOKENS, **greedy)
        usage = model.generate([long, short])[1].usage
    return usage.decode_steps / usage.generation_seconds


def decode_while_writing(options):
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        return decode_speed(options, folder), decode_speed(options, None)


def rows(options):
    for job, measure, unit in (
        ("1B Q4_K_M, first token of 4,096 after a restart", restart, "s"),
        ("1B Q4_K_M, decode while cache_dir is written", decode_while_writing, "tokens/s"),
    ):
        if wanted(options, job):
            options.cache.mkdir(parents=True, exist_ok=True)
            ours, theirs = median_pair([measure(options) for _ in range(options.rounds)])
            yield Row(job=job, peer=PEER, unit=unit, ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
