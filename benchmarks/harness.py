"""What the rows of the speed table share. Each module of rows has `rows(options)`."""

import argparse
import contextlib
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import attrs

INFERLOOM = [sys.executable, "-m", "inferloom"]


@attrs.frozen(kw_only=True)
class Row:
    job: str
    peer: str
    unit: str
    ours: float
    theirs: float

    @property
    def ratio(self):
        """How many times as fast inferloom is. The unit "s" is a time; all others are speeds."""
        return self.theirs / self.ours if self.unit == "s" else self.ours / self.theirs

    def __str__(self):
        figures = (f"{x:,.0f}" if x >= 100 else f"{x:#.3g}" for x in (self.ours, self.theirs))
        cells = [self.job, self.unit, *figures, self.peer, f"{self.ratio:.2f}"]
        return f"| {' | '.join(cells)} |"


HEADING = "| job | unit | inferloom | peer | which | ratio |\n|---|---|--:|--:|---|--:|"


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--llama-cpp", type=Path, required=True, help="its source tree, built natively in build/")
    add("--cache", type=Path, default=Path("build/benchmarks"), help="where models are kept")
    add("-t", "--threads", type=int, default=2)
    add("-r", "--rounds", type=int, default=3)
    add("--only", default="", metavar="REGEX", help="measure just the jobs that match")
    return parser


def wanted(options, *jobs):
    return any(re.search(options.only, job) for job in jobs)


def llama_program(options, name):
    return options.llama_cpp / "build" / "bin" / name


def race(options, *runners):
    """Call the runners in turn, round after round, and return each one's list of results."""
    rounds = [[run() for run in runners] for _ in range(options.rounds)]
    return list(zip(*rounds, strict=True))


def median_pair(pairs):
    """The pair whose ratio is the median, or the lower of the two in the middle."""
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[(len(pairs) - 1) // 2]


def output_of(*command):
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@contextlib.contextmanager
def workers(script, *pythons):
    """For each Python, a function that hands a job to the script's `serve` in a new process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        started = (subprocess.Popen([python, script, "--worker"], **pipes) for python in pythons)
        yield [functools.partial(_ask, stack.enter_context(worker)) for worker in started]


def _ask(worker, **job):
    print(json.dumps(job), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def serve(measure):
    """In a process that `workers` started, do its jobs and exit. Elsewhere, do nothing."""
    if sys.argv[1:] == ["--worker"]:
        for line in sys.stdin:
            print(json.dumps(measure(**json.loads(line))), flush=True)
        sys.exit()


def print_rows(rows, description):
    """The `main` of a module of rows."""
    options = make_parser(description).parse_args()
    print(HEADING)
    for row in rows(options):
        print(row, flush=True)
