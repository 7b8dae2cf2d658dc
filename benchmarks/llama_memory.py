"""Peak memory of a 512-token prompt and 64 more tokens, at the model's largest context."""

import itertools
import json
import os
import subprocess
import sys

from harness import INFERLOOM, make_parser, output_of, wanted
from llama_models import CODEBOOK_TYPES, QUANTIZED, model_file

PROMPT, DECODE = 512, 64
# Two bytes for each key and value of every layer's key/value heads.
CACHE_BYTES_PER_TOKEN = {"SmolLM2": 2 * 2 * 30 * 3 * 64, "1B": 2 * 2 * 16 * 8 * 64}
MODELS = [
    *itertools.product(CACHE_BYTES_PER_TOKEN, QUANTIZED),
    *itertools.product(["1B"], CODEBOOK_TYPES),
]


def peak_bytes(*command):
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(process.args)} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    options = make_parser(__doc__).parse_args()
    print("| model | context | file, MB | peak, MB | bound, MB |\n|---|--:|--:|--:|--:|")
    within = True
    for shape, quantization in MODELS:
        if wanted(options, f"{shape} {quantization}"):
            path = model_file(options, shape, quantization)
            context = json.loads(output_of(*INFERLOOM, "info", "-m", path, "--json"))["context"]
            flags = ["-m", path, "-t", options.threads, "-c", context, "--backend", "cpu"]
            sizes = ["-p", PROMPT, "-n", DECODE, "-r", 1, "--no-warmup"]
            peak = peak_bytes(*INFERLOOM, "bench", *flags, *sizes)
            size = path.stat().st_size
            bound = 1.15 * size + (PROMPT + DECODE) * CACHE_BYTES_PER_TOKEN[shape] + 150e6
            within &= peak <= bound
            figures = " | ".join(f"{count / 1e6:,.0f}" for count in (size, peak, bound))
            print(f"| {shape} {quantization} | {context:,} | {figures} |", flush=True)
    sys.exit(0 if within else "A peak is over its bound.")


if __name__ == "__main__":
    main()
