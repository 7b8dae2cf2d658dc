"""Translate English lines from standard input, in batches and in order.

echo "The house is wonderful." | python translate.py German
"""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator

import inferloom


def translate(model: inferloom.Model, lines: Iterable[str], language: str) -> Iterator[str]:
    """Yield one line for each line. A blank one stays blank, and so does one that fails."""
    to_write, to_run = itertools.tee(line.strip() for line in lines)
    prompts = (f"translate English to {language}: {line}" for line in to_run if line)
    results = model.generate_each(prompts, errors="return", beams=4)
    for number, line in enumerate(to_write, start=1):
        done = next(results) if line else None
        if done is not None and done.finish_reason != "stop":
            print(f"Line {number}: {done.error or 'the translation was cut'}", file=sys.stderr)
        yield "" if done is None else done.text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=["German", "French", "Romanian"])
    parser.add_argument("-m", "--model", default="google-t5/t5-small")
    arguments = parser.parse_args()
    with inferloom.load(arguments.model, quantize="q8_0") as model:
        for translation in translate(model, sys.stdin, arguments.language):
            print(translation)
