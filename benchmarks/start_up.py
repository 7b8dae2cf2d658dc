"""From starting the command to its first token, with the file in the page cache."""

import functools
import os
import subprocess
import sys
import time

from harness import INFERLOOM, Row, llama_program, print_rows, race, wanted
from llama_models import QUANTIZED, model_file

# llama.cpp's quickest start: by default it warms up, and clears a cache for the whole context.
THEIR_FLAGS = ["-c", 512, "--no-warmup", "-no-cnv", "--no-display-prompt"]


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


def rows(options):
    # pip compiles what it installs; a checkout gets the same from the first round.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(options.cache.resolve() / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    for quantization in QUANTIZED:
        job = f"1B {quantization}, command to first token"
        if not wanted(options, job):
            continue
        path = model_file(options, "1B", quantization)
        flags = ["-m", path, "-t", options.threads, "-p", "Once upon a time", "-n", 4, "-s", 1]
        commands = [
            [*INFERLOOM, "generate", *flags],
            [llama_program(options, "llama-completion"), *flags, *THEIR_FLAGS],
        ]
        runners = [functools.partial(seconds_to_output, each, environment) for each in commands]
        for warm_up in runners:
            warm_up()
        ours, theirs = map(min, race(options, *runners))
        yield Row(job=job, peer="llama.cpp", unit="s", ours=ours, theirs=theirs, goal=1 / 1.2)


if __name__ == "__main__":
    print_rows(rows, __doc__)
