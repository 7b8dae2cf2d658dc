"""From starting the command to its first token, with the file in the page cache."""

import functools
import itertools
import os
import subprocess
import sys
import time

import numpy as np

from harness import INFERLOOM, Row, llama_program, print_rows, race, wanted
from llama_models import QUANTIZED, model_file

# llama.cpp's quickest start: by default it warms up, and clears a cache for the whole context.
THEIR_FLAGS = ["-c", 512, "--no-warmup", "-no-cnv", "--no-display-prompt"]
REST_SECONDS = 5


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


def measure(options, quantization, prepare):
    # pip compiles what it installs; a checkout gets the same from the first run.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(options.cache.resolve() / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    path = model_file(options, "1B", quantization)
    flags = ["-m", path, "-t", options.threads, "-p", "Once upon a time", "-n", 4, "-s", 1]
    commands = [
        [*INFERLOOM, "generate", *flags],
        [llama_program(options, "llama-completion"), *flags, *THEIR_FLAGS],
    ]

    def run(command):
        prepare(path)
        return seconds_to_output(command, environment)

    for command in commands:
        seconds_to_output(command, environment)
    return map(min, race(options, *(functools.partial(run, each) for each in commands)))


def rows(options):
    for (state, prepare), quantization in itertools.product(PREPARATIONS.items(), QUANTIZED):
        if wanted(options, job := f"1B {quantization}, command to first token{state}"):
            ours, theirs = measure(options, quantization, prepare)
            yield Row(job=job, peer="llama.cpp", unit="s", ours=ours, theirs=theirs, goal=1 / 1.2)


if __name__ == "__main__":
    print_rows(rows, __doc__)
