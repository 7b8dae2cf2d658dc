"""Prompts and decoding at several depths, beside an earlier release and the machine's limits.

Give it a Python in which the release is installed. Each side runs in a process of its own.
"""

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import time

import inferloom
from harness import make_parser, median_pair, wanted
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


def measure(job):
    """Tokens a second, and the share of the limit: of int8 products, or of the memory's reads."""
    model = load(job["path"], job["cache_type"], job["threads"], job["device"])
    # After the first round, the prefix cache has the tokens up to the depth.
    prefix, fresh = token_ids(job["depth"], 0), 1 + job["round"]
    if job["decodes"]:
        usage = model.generate([*prefix, fresh], max_tokens=DECODED + 1, **GREEDY).usage
        speed = DECODED / usage.generation_seconds
        read = model.info.weight_bytes + job["depth"] * model.info.cache_bytes_per_token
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


def ask(worker, job):
    print(json.dumps(job), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    print("| job | tokens/s | the release's | ratio | of the limit |\n|---|--:|--:|--:|--:|")
    with contextlib.ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(subprocess.Popen([python, __file__, "--worker"], **pipes))
            for python in (sys.executable, options.python)
        )
        for name, shape, weights, depth, cache_type, decodes in jobs():
            if not wanted(options, name):
                continue
            job = {"path": str(model_file(options, shape, weights)), "threads": options.threads}
            job |= {"depth": depth, "cache_type": cache_type, "decodes": decodes}
            sides = (ours, options.device), (theirs, options.release_device)
            rounds = [
                [ask(worker, job | {"round": number, "device": device}) for worker, device in sides]
                for number in range(1 + options.rounds)
            ][1:]
            new, old = median_pair([[speed for speed, _ in pair] for pair in rounds])
            share = statistics.median(pair[0][1] for pair in rounds)
            print(f"| {name} | {new:.1f} | {old:.1f} | {new / old:.2f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        for line in sys.stdin:
            print(json.dumps(measure(json.loads(line))), flush=True)
    else:
        parser = make_parser(__doc__)
        parser.add_argument("python", help="a Python in which the release is installed")
        parser.add_argument("--device", help="this tree's instruction set")
        parser.add_argument("--release-device", help="the release's")
        compare(parser.parse_args())
