"""Prompts and decoding at several depths, beside an earlier release and the machine's limits.

Give it a Python in which the release is installed. Each side runs in a process of its own.
"""

import functools
import statistics
import sys
import time

import inferloom
from harness import make_parser, median_pair, serve, wanted, workers
from llama_models import QUANTIZED, model_file

PROMPT, DECODED = 512, 16
DEPTHS = (4096, 16384)
GREEDY = {"temperature": 0, "ignore_eos": True}


def token_ids(count, start):
    return [100 + (start + 37 * place) % 9000 for place in range(count)]


@functools.lru_cache(maxsize=1)
def load(path, cache_type, threads, device):
    types = {"cache_type_k": cache_type, "cache_type_v": cache_type}
    return inferloom.load(path, threads=threads, device=device, context=20_000, **types)


def measure(path, cache_type, threads, device, depth, decodes, fresh):
    """Tokens a second, and the share of the limit: of int8 products, or of the memory's reads."""
    model = load(path, cache_type, threads, device)
    prefix = token_ids(depth, 0)  # after the first round, the prefix cache has it
    if decodes:
        usage = model.generate([*prefix, fresh], max_tokens=DECODED + 1, **GREEDY).usage
        speed = DECODED / usage.generation_seconds
        read = model.info.weight_bytes + depth * model.info.cache_bytes_per_token
        return speed, speed * read / model.program.read_bandwidth()
    with model.program.profile() as ops:
        started = time.perf_counter()
        model.generate(prefix + token_ids(PROMPT, fresh), max_tokens=1, **GREEDY)
        seconds = time.perf_counter() - started
    products = [op for op in ops if op.arithmetic == "int8"]
    rate = sum(op.operations for op in products) / sum(op.seconds for op in products)
    return PROMPT / seconds, rate / model.program.arithmetic_rates()["int8"]


def jobs():
    """Each job's name, shape, weights, depth and cache type, and whether it decodes."""
    for shape in ("1B", "8B"):
        for weights in QUANTIZED:
            yield f"{shape} {weights} prompt", shape, weights, 0, "f16", False
    for cache_type in ("f16", "q8_0"):
        for depth in DEPTHS:
            for test in ("prompt", "decode"):
                name = f"1B Q4_0 {test} at depth {depth:,}, {cache_type} cache"
                yield name, "1B", "Q4_0", depth, cache_type, test == "decode"


def sampling_share(options):
    """Of a step of 64 sequences with the default samplers: the read-out, and all of Python."""
    with inferloom.load(model_file(options, "1B", "Q4_0"), threads=options.threads) as model:
        prompts, shares = [[100 + each] for each in range(64)], []
        for _ in range(1 + options.rounds):
            with model.program.profile() as ops:
                started = time.perf_counter()
                model.generate(prompts, max_tokens=DECODED, ignore_eos=True)
                seconds = time.perf_counter() - started
            shares.append(1 - sum(op.seconds for op in ops if "read_out" not in op.name) / seconds)
    return statistics.median(shares[1:])


def compare(options):
    print("| job | tokens/s | the release's | ratio | of the limit |\n|---|--:|--:|--:|--:|")
    with workers(__file__, sys.executable, options.python) as (ours, theirs):
        for name, shape, weights, depth, cache_type, decodes in jobs():
            if not wanted(options, name):
                continue
            job = {"path": str(model_file(options, shape, weights)), "threads": options.threads}
            job |= {"depth": depth, "cache_type": cache_type, "decodes": decodes}
            sides = (ours, options.device), (theirs, options.release_device)
            rounds = [
                [ask(**job, fresh=1 + number, device=device) for ask, device in sides]
                for number in range(1 + options.rounds)
            ][1:]
            new, old = median_pair([[speed for speed, _ in pair] for pair in rounds])
            share = statistics.median(pair[0][1] for pair in rounds)
            print(f"| {name} | {new:.1f} | {old:.1f} | {new / old:.2f} | {share:.0%} |", flush=True)
    if wanted(options, "sampling"):
        print(f"\nSampling takes {sampling_share(options):.1%} of a step of 64 sequences.")


if __name__ == "__main__":
    serve(measure)
    parser = make_parser(__doc__)
    parser.add_argument("python", help="a Python in which the release is installed")
    parser.add_argument("--device", help="this tree's instruction set")
    parser.add_argument("--release-device", help="the release's")
    compare(parser.parse_args())
