"""Mixtures of experts beside llama.cpp: a real Granite, and a few layers of two larger shapes."""

from harness import print_rows, wanted
from llama_models import model_file
from llama_speed import DECODE, Job, measure_wanted, share_of_bandwidth

GRANITE = "Granite MoE"
QUANTIZED = ("Q4_K_M", "Q8_0")
JOBS = [
    *(Job(GRANITE, name) for name in QUANTIZED),
    *(Job(GRANITE, name, DECODE, sequences=8) for name in QUANTIZED),
    Job("Qwen3-30B-A3B", "Q4_K_M"),
    Job("gpt-oss-20b", "MXFP4_MOE"),
]


def rows(options):
    yield from measure_wanted(JOBS, options)
    for quantization in QUANTIZED:
        if wanted(options, name := f"{GRANITE} {quantization} weights read in decode"):
            path = model_file(options, GRANITE, quantization)
            yield share_of_bandwidth(name, path, options)


if __name__ == "__main__":
    print_rows(rows, __doc__)
