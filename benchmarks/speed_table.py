"""Measures the speeds of docs/performance.md that have no command of their own."""

import importlib

from harness import HEADING, make_parser

MODULES = (
    "llama_speed",
    "experts",
    "hybrids",
    "start_up",
    "prompt_cache",
    "speculation",
    "draft_model",
    "crowding",
    "translation",
    "sentence_embedding",
    "long_embedding",
    "encoders",
    "adapters",
)


def main():
    parser = make_parser(__doc__)
    options = parser.parse_args()
    print(HEADING)
    measured = 0
    for name in MODULES:
        for row in importlib.import_module(name).rows(options):
            print(row, flush=True)
            measured += 1
    if not measured:
        parser.error(f"no job matches {options.only!r}")


if __name__ == "__main__":
    main()
