"""Measures every row of docs/performance.md, and draws its chart."""

import importlib
from pathlib import Path

from harness import HEADING, make_parser
from speed_chart import draw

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
    parser.add_argument("--chart", type=Path, help="default: speed.svg beside the models")
    options = parser.parse_args()
    print(HEADING)
    lines = []
    for name in MODULES:
        for row in importlib.import_module(name).rows(options):
            print(row, flush=True)
            lines.append(str(row))
    if not lines:
        parser.error(f"no job matches {options.only!r}")
    draw(lines, options.chart or options.cache / "speed.svg")


if __name__ == "__main__":
    main()
