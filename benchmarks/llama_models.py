"""The GGUF files that the LLaMA benchmarks run on, each made on first use."""

import sys
from pathlib import Path

from harness import INFERLOOM, llama_program, output_of

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZED = ("Q4_0", "Q8_0", "Q4_K_M")


def model_file(options, shape, quantization):
    """`shape` is "SmolLM2", which llama.cpp quantizes, or "1B", which has random weights."""
    path = options.cache / f"{shape.lower()}-{quantization}.gguf"
    if path.exists():
        return path
    options.cache.mkdir(parents=True, exist_ok=True)
    if shape == "1B":
        script = Path(__file__).with_name("llama_1b_shape.py")
        flags = ["--quantize", quantization, "--llama-cpp", options.llama_cpp]
        output_of(sys.executable, script, path, *flags)
    elif quantization == "F16":
        output_of(*INFERLOOM, "convert", SMOLLM2, path, "--quantize", "F16")
    else:
        partial, source = path.with_suffix(".partial"), model_file(options, shape, "F16")
        output_of(llama_program(options, "llama-quantize"), source, partial, quantization)
        partial.rename(path)
    return path
