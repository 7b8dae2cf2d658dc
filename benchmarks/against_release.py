"""This tree beside an earlier release: the speed in adjacent pairs, and the same bits from float
weights on `cpu`.

Give it a Python in which the release is installed. Each side runs in a process of its own.
"""

import argparse
import functools
import hashlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import inferloom
from harness import median_pair, serve, workers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    f"The keeper of lighthouse {number} climbs the stairs at dusk{' and winds the clock' * extra}."
    for number, extra in zip(range(128), [0, 1, 2, 3] * 32, strict=True)
]
IDS = [100 + 37 * place % 9000 for place in range(2048)]
FIXED = {"ignore_eos": True, "reuse_prefix": False, "seed": 1}


def tokens_and_logprobs(done):
    return [(each.tokens, [entry.logprob for entry in each.logprobs or ()]) for each in done]


def eight_users(model):
    def user(number):
        question = [{"role": "user", "content": " ".join(SENTENCES[number::32])}]
        return model.chat(question, max_tokens=32, logprobs=0, **FIXED)

    with ThreadPoolExecutor(8) as pool:
        return tokens_and_logprobs(pool.map(user, range(8)))


def generate(prompts, **options):
    return lambda model: tokens_and_logprobs(model.generate(prompts, **FIXED, **options))


TRANSLATIONS = [f"translate English to German: {each}" for each in SENTENCES[:16]]
# Each job's model, its `quantize`, and a function. Without `quantize`, its result must not differ
# by a bit.
JOBS = {
    "SmolLM2 logits": (SMOLLM2, None, lambda model: model.logits(IDS[:64]).tobytes()),
    "SmolLM2 Q4_0 prefill of 512": (
        SMOLLM2,
        "Q4_0",
        generate([IDS[:512]], max_tokens=1, logprobs=0),
    ),
    "SmolLM2 Q4_0 decode": (SMOLLM2, "Q4_0", generate([IDS[:4]], max_tokens=64)),
    "SmolLM2 Q4_0 four beams": (SMOLLM2, "Q4_0", generate([IDS[:4]], max_tokens=32, beams=4)),
    "SmolLM2 Q4_0 eight users": (SMOLLM2, "Q4_0", eight_users),
    "SmolLM2 Q4_0 embedding of 2,048": (SMOLLM2, "Q4_0", lambda model: model.embed(IDS).tobytes()),
    "t5-small logits": (T5, None, lambda model: model.logits(IDS[:32], source=IDS[:99]).tobytes()),
    "t5-small Q8_0 one": (T5, "Q8_0", generate(TRANSLATIONS[:1], max_tokens=64, logprobs=0)),
    "t5-small Q8_0 batch": (T5, "Q8_0", generate(TRANSLATIONS, max_tokens=24)),
    "MiniLM": (MINILM, None, lambda model: model.embed(SENTENCES[:32]).tobytes()),
    "MiniLM Q8_0": (MINILM, "Q8_0", lambda model: model.embed(SENTENCES).tobytes()),
    "MiniLM Q8_0 one by one": (
        MINILM,
        "Q8_0",
        lambda model: [model.embed(each).tobytes() for each in SENTENCES[:64]],
    ),
}


@functools.lru_cache(maxsize=1)
def load(source, quantize, threads):
    return inferloom.load(source, backend="cpu", quantize=quantize, threads=threads)


def measure(name, threads):
    """A job's seconds, and its result's hash."""
    source, quantize, job = JOBS[name]
    model = load(source, quantize, threads)
    start = time.perf_counter()
    result = job(model)
    return time.perf_counter() - start, hashlib.sha256(repr(result).encode()).hexdigest()


def compare(options):
    are_all_same = True
    print("| job | bits | seconds | the release's | times as fast |\n|---|---|--:|--:|--:|")
    with workers(__file__, sys.executable, options.python) as sides:
        for job in (job for job in JOBS if options.only in job):
            rounds = [
                [ask(name=job, threads=options.threads) for ask in sides]
                for _ in range(1 + options.rounds)
            ]
            is_same = len({digest for pair in rounds for _, digest in pair}) == 1
            are_all_same &= is_same or JOBS[job][1] is not None
            ours, theirs = median_pair([[seconds for seconds, _ in pair] for pair in rounds[1:]])
            bits = "same" if is_same else "different"
            print(
                f"| {job} | {bits} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.3f} |", flush=True
            )
    return are_all_same


if __name__ == "__main__":
    serve(measure)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python in which the release is installed")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=11)
    parser.add_argument("--only", default="", metavar="TEXT", help="just the jobs with this name")
    if not compare(parser.parse_args()):
        sys.exit("Some results differ from the release's.")
