"""Compares `inferloom convert` with llama-quantize at each type: bytes, perplexity and CPU time.

Where all tensors are the same byte for byte, so is the perplexity, and it is not measured.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from inferloom.registry import discover
from inferloom.sources import open_checkpoint

TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--model", required=True, help="an F16 GGUF, which both start from")
    parser.add_argument("--text", required=True, help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens each")
    parser.add_argument("--threads", type=int, default=1)
    return parser.parse_args()


def run(*command):
    """Return what a program prints, and the CPU seconds that it takes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return done.stdout + done.stderr, seconds


def count_equal_tensors(*paths):
    ours, theirs = (open_checkpoint(path, discover()).tensors for path in paths)
    equal = sum(
        np.array_equal(tensor.read(0, tensor.row_count), ours[name].read(0, tensor.row_count))
        for name, tensor in theirs.items()
    )
    return equal, len(theirs)


def perplexity(path, options):
    settings = ["-c", 512, "-b", 512, "--chunks", options.chunks, "-t", options.threads]
    log, _ = run(options.llama_cpp / "llama-perplexity", "-m", path, "-f", options.text, *settings)
    return float(re.search(rf"\[{options.chunks}\]([\d.]+)", log)[1])


def compare(weight_type, folder, options):
    ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
    convert = [sys.executable, "-m", "inferloom", "convert", options.model, ours]
    _, our_seconds = run(*convert, "--quantize", weight_type, "-t", options.threads)
    _, their_seconds = run(
        options.llama_cpp / "llama-quantize", options.model, theirs, weight_type, options.threads
    )
    equal, total = count_equal_tensors(ours, theirs)
    quality = "the same"
    if equal < total:
        mine, peers = perplexity(ours, options), perplexity(theirs, options)
        quality = f"{mine:.3f} against {peers:.3f} ({mine / peers - 1:+.2%})"
    speed = f"{our_seconds:.1f} against {their_seconds:.1f} ({our_seconds / their_seconds:.1f}x)"
    return f"| {weight_type} | {equal} of {total} | {quality} | {speed} |"


def main():
    options = parse_arguments()
    print("| type | identical tensors | perplexity | CPU seconds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for weight_type in options.types:
            print(compare(weight_type, Path(folder), options), flush=True)


if __name__ == "__main__":
    main()
