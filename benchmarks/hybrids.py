"""A recurrent hybrid and a windowed model beside llama.cpp, in their shapes with random weights."""

from harness import print_rows
from llama_speed import Job, measure_wanted

JOBS = [
    Job(shape, "Q4_K_M", depth=depth)
    for shape in ("Qwen3.5-0.8B", "Gemma 4 E2B")
    for depth in (0, 4096)
]


def rows(options):
    return measure_wanted(JOBS, options)


if __name__ == "__main__":
    print_rows(rows, __doc__)
