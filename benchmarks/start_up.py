"""From starting the command to its first token, with the files in the page cache; and what
mapped weights cost in decode."""

import functools
import itertools
import os
import subprocess
import sys
import time

import numpy as np

import inferloom
from harness import INFERLOOM, Row, llama_program, median_pair, print_rows, race, wanted
from llama_models import QUANTIZED, model_file

# llama.cpp's quickest start: by default it warms up, and clears a cache for the whole context.
THEIR_FLAGS = ["-c", 512, "--no-warmup", "-no-cnv", "--no-display-prompt"]
REST_SECONDS = 5
MAPPED = ("Q8_0", "Q4_K_M")
BURST = 8


def seconds_to_output(command, environment):
    words = [str(word) for word in command]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    began = time.perf_counter()
    with subprocess.Popen(words, env=environment, **streams) as process:
        first = process.stdout.read(1)
        seconds = time.perf_counter() - began
        rest = process.stdout.read()
    if process.returncode or not (first + rest).strip():
        sys.exit(f"{' '.join(words)} gave no text.")
    return seconds


def rest(_path):
    time.sleep(REST_SECONDS)


def touch_memory(path):
    np.ones(2 * path.stat().st_size, np.uint8)


# Some hypervisors take freed memory back within seconds, and are slow to lend it again. On other
# machines these two are the same.
PREPARATIONS = {"": rest, ", memory in hand": touch_memory}


def measure(options, quantization, prepare, *our_flags):
    # pip compiles what it installs; a checkout gets the same from the first run.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(options.cache.resolve() / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    path = model_file(options, "1B", quantization)
    flags = ["-m", path, "-t", options.threads, "-p", "Once upon a time", "-n", 4, "-s", 1]
    commands = [
        [*INFERLOOM, "generate", *flags, *our_flags],
        [llama_program(options, "llama-completion"), *flags, *THEIR_FLAGS],
    ]

    def run(command):
        prepare(path)
        return seconds_to_output(command, environment)

    for command in commands:  # with --mapped, this writes the packed copy
        seconds_to_output(command, environment)
    return map(min, race(options, *(functools.partial(run, each) for each in commands)))


def mapped_decode(job, path, options):
    """Both models stay loaded, and take turns at short bursts."""

    def decode(model):
        settings = {"temperature": 0, "ignore_eos": True, "speculate": False}
        return (
            BURST / model.generate([7], max_tokens=1 + BURST, **settings).usage.generation_seconds
        )

    load = functools.partial(inferloom.load, path, backend="cpu", threads=options.threads)
    with load(mapped=True) as mapped, load() as copied:
        pairs = [(decode(mapped), decode(copied)) for _ in range(5 * options.rounds)]
    ours, theirs = median_pair(pairs)
    peer = "inferloom without it"
    return Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs)


def rows(options):
    os.environ["INFERLOOM_CACHE"] = str(options.cache.resolve())
    for (state, prepare), quantization in itertools.product(PREPARATIONS.items(), QUANTIZED):
        if wanted(options, job := f"1B {quantization}, command to first token{state}"):
            ours, theirs = measure(options, quantization, prepare)
            yield Row(job=job, peer="llama.cpp", unit="s", ours=ours, theirs=theirs)
    for quantization in MAPPED:
        if wanted(options, job := f"1B {quantization} mapped, command to first token"):
            ours, theirs = measure(options, quantization, rest, "--mapped")
            yield Row(job=job, peer="llama.cpp", unit="s", ours=ours, theirs=theirs)
        if wanted(options, job := f"1B {quantization} mapped, decode"):
            yield mapped_decode(job, model_file(options, "1B", quantization), options)


if __name__ == "__main__":
    print_rows(rows, __doc__)
