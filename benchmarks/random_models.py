"""Writes GGUF files with the geometry of a real model and random weights, for timing."""

import argparse
import functools
from pathlib import Path

import attrs
import gguf
import numpy as np

from inferloom import Checkpoint
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from inferloom.tensor import Tensor
from llama_models import SINGLE_TYPES
from shapes import SHAPES

# Speed does not depend on the values, so every matrix repeats a few rows. That saves minutes.
DISTINCT_ROWS = 509


@functools.cache
def distinct_rows(weight_type, columns):
    rng = np.random.default_rng(0)
    if weight_type.quantize is None:
        # Any two of these bytes make a small, finite float16, wherever the type keeps its scales.
        return rng.integers(4, 12, (DISTINCT_ROWS, weight_type.row_bytes(columns)), np.uint8)
    values = rng.standard_normal((DISTINCT_ROWS, columns), np.float32)
    return weight_type.quantize(values * np.float32(columns**-0.5))


def stored(tensor):
    if tensor.name.endswith(".ssm_a"):  # rates of decay
        return np.full(tensor.shape, -0.1, np.float32).view(np.uint8)
    if len(tensor.shape) == 1 or tensor.name.endswith(".bias"):
        return np.full(tensor.shape, tensor.name.endswith(".weight"), np.float32).view(np.uint8)
    rows = distinct_rows(tensor.type, tensor.columns)
    if tensor.name == "token_embd.weight" and tensor.type.quantize:
        # Small embeddings would drown in attention's average, and all tokens choose alike.
        rows = tensor.type.quantize(tensor.type.dequantize(rows) * np.float32(tensor.columns**0.5))
    return np.resize(rows, (tensor.row_count, tensor.row_bytes))


def write(path, shape, quantization, llama_cpp):
    """`llama_cpp` is its source tree, whose models folder has the Llama 3 vocabulary."""
    registry = discover()
    f32 = registry.weight_types["F32"]
    blank = {
        name: Tensor(name=name, shape=sizes, type=f32, read=None)
        for name, sizes in shape.tensors().items()
    }
    checkpoint = Checkpoint(source=str(path), metadata=shape.settings(), tensors=blank)
    if quantization == "MXFP4_MOE":  # as gpt-oss is published
        tensors = registry.quantizations["Q8_0"].apply(checkpoint).tensors
        mxfp4 = registry.weight_types["MXFP4"]
        tensors = {k: attrs.evolve(t, type=mxfp4) if t.shape[2:] else t for k, t in tensors.items()}
    elif quantization in registry.quantizations and quantization not in SINGLE_TYPES:
        tensors = registry.quantizations[quantization].apply(checkpoint).tensors
    else:  # one type for every matrix
        only = registry.weight_types[quantization]
        tensors = {k: attrs.evolve(t, type=only) if t.shape[1:] else t for k, t in blank.items()}
    vocabulary = open_vocabulary(llama_cpp, registry, shape.vocabulary)

    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, shape.architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (shape.settings() | vocabulary).items():
        if key != "general.architecture":
            value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            adders.get(type(value), writer.add_array)(key, value)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType(tensor.type.gguf_id)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(stored(tensor))
    writer.close()
    partial.rename(path)


def open_vocabulary(llama_cpp, registry, size):
    """Llama 3's, padded to `size` with unused tokens."""
    source = llama_cpp / "models" / "ggml-vocab-llama-bpe.gguf"
    keys = dict(open_checkpoint(str(source), registry).vocabulary.metadata)
    tokens, kinds = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
    padding = [f"[PAD{token}]" for token in range(len(keys[tokens]), size)]
    keys[tokens] = [*keys[tokens], *padding]
    keys[kinds] = [*map(int, keys[kinds]), *[int(gguf.TokenType.UNUSED)] * len(padding)]
    return keys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    parser.add_argument("--quantize", default="Q4_0")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source tree")
    options = parser.parse_args()
    write(options.output, SHAPES[options.shape], options.quantize, options.llama_cpp)


if __name__ == "__main__":
    main()
