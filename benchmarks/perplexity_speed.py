"""Times the whole `inferloom perplexity` command beside llama-perplexity, and compares figures."""

import functools
import re
import subprocess
import sys
import time

from harness import HEADING, INFERLOOM, Row, llama_program, make_parser, race

FIGURE = re.compile(r"^(?:perplexity +|.*Final estimate: PPL = )([\d.]+)", re.MULTILINE)


def timed(*command):
    """Return the seconds that a command takes, and the perplexity that it prints."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    seconds = time.perf_counter() - start
    if not (figure := FIGURE.search(done.stdout + done.stderr)):
        sys.exit(f"{command[0]} gave no perplexity:\n{done.stderr[-2000:]}")
    return seconds, float(figure[1])


def main():
    parser = make_parser(__doc__)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file")
    parser.add_argument("-f", "--text", required=True, help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("-c", "--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=20)
    options = parser.parse_args()
    flags = ["-m", options.model, "-f", options.text, "-c", options.context]
    flags += ["--chunks", options.chunks, "-t", options.threads]
    programs = ([*INFERLOOM, "perplexity"], [llama_program(options, "llama-perplexity")])

    runs = race(options, *(functools.partial(timed, *program, *flags) for program in programs))

    (our_seconds, ours), (their_seconds, theirs) = map(min, runs)
    job = f"perplexity, {options.chunks} chunks of {options.context}"
    print(HEADING)
    print(Row(job=job, peer="llama.cpp", unit="s", ours=our_seconds, theirs=their_seconds))
    print(f"\nPerplexity {ours} against {theirs}: {ours / theirs - 1:+.3%}")


if __name__ == "__main__":
    main()
