"""The GGUF files that the benchmarks beside llama.cpp run on, each made on first use."""

import sys
from pathlib import Path

from harness import INFERLOOM, llama_program, output_of

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MODELS = {
    "SmolLM2": SMOLLM2,
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Granite MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
QUANTIZED = ("Q4_0", "Q8_0", "Q4_K_M")
CODEBOOK_TYPES = ("IQ3_S", "IQ2_S", "MXFP4")
# With random weights these go in every matrix, even where `convert` has a mix of the same name.
SINGLE_TYPES = ("Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", *CODEBOOK_TYPES)


def model_file(options, shape, quantization):
    """`shape` is one of `REAL_MODELS`, which llama.cpp quantizes, or one with random weights."""
    path = options.cache / f"{shape.lower().replace(' ', '-')}-{quantization}.gguf"
    if path.exists():
        return path
    options.cache.mkdir(parents=True, exist_ok=True)
    if shape not in REAL_MODELS:
        script = Path(__file__).with_name("random_models.py")
        flags = ["--shape", shape, "--quantize", quantization, "--llama-cpp", options.llama_cpp]
        output_of(sys.executable, script, path, *flags)
    elif quantization == "F16":
        output_of(*INFERLOOM, "convert", REAL_MODELS[shape], path, "--quantize", "F16")
    else:
        partial, source = path.with_suffix(".partial"), model_file(options, shape, "F16")
        output_of(llama_program(options, "llama-quantize"), source, partial, quantization)
        partial.rename(path)
    return path
