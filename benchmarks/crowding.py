"""Decoding with too many threads, and beside busy programs, against having the cores alone."""

import contextlib
import subprocess
import sys

import inferloom
from harness import Row, print_rows, wanted
from in_process import least_seconds, timed
from llama_models import model_file

STEPS = 64
JOBS = {  # threads and busy programs, each for one core
    "SmolLM2 Q4_0 decode, 8 threads to a core": (8, 0),
    "SmolLM2 Q4_0 decode, every core busy": (1, 1),
}


@contextlib.contextmanager
def busy_programs(count):
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def decoding_seconds(path, threads, busy):
    with inferloom.load(path, backend="cpu", threads=threads) as model, busy_programs(busy):
        settings = {"max_tokens": STEPS, "temperature": 0, "ignore_eos": True, "speculate": False}
        return timed(lambda: model.generate([7], **settings), 2)()


def measure(options, threads, busy):
    """It takes the machine to have as many cores as `--threads` says."""
    path, cores = model_file(options, "SmolLM2", "Q4_0"), options.threads
    return least_seconds(
        options,
        lambda: decoding_seconds(path, threads * cores, busy * cores),
        lambda: decoding_seconds(path, cores, 0),
    )


def rows(options):
    for job, (threads, busy) in JOBS.items():
        if wanted(options, job):
            ours, theirs = (STEPS / seconds for seconds in measure(options, threads, busy))
            peer = "inferloom uncrowded"
            yield Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
