"""Writes GGUF files with the geometry of Llama-3.2-1B and random weights, for timing."""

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

LAYERS, WIDTH, FEED_FORWARD, HEADS, KV_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 128_256
# Speed does not depend on the values, so every matrix repeats a few rows. That saves minutes.
DISTINCT_ROWS = 509


def shapes():
    kv_width = WIDTH // HEADS * KV_HEADS
    block = {
        "attn_norm": (WIDTH,),
        "attn_q": (WIDTH, WIDTH),
        "attn_k": (kv_width, WIDTH),
        "attn_v": (kv_width, WIDTH),
        "attn_output": (WIDTH, WIDTH),
        "ffn_norm": (WIDTH,),
        "ffn_gate": (FEED_FORWARD, WIDTH),
        "ffn_up": (FEED_FORWARD, WIDTH),
        "ffn_down": (WIDTH, FEED_FORWARD),
    }
    named = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    named |= {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in named.items()}


def settings():
    return {
        "general.architecture": "llama",
        "llama.block_count": LAYERS,
        "llama.context_length": 131_072,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": FEED_FORWARD,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 500_000.0,
        "llama.rope.dimension_count": WIDTH // HEADS,
    }


@functools.cache
def distinct_rows(weight_type, columns):
    rng = np.random.default_rng(0)
    if weight_type.quantize is None:
        # Any two of these bytes make a small, finite float16, wherever the type keeps its scales.
        return rng.integers(4, 12, (DISTINCT_ROWS, weight_type.row_bytes(columns)), np.uint8)
    values = rng.standard_normal((DISTINCT_ROWS, columns), np.float32)
    return weight_type.quantize(values * np.float32(columns**-0.5))


def stored(tensor):
    if len(tensor.shape) == 1:
        return np.ones(tensor.shape, np.float32).view(np.uint8)
    return np.resize(
        distinct_rows(tensor.type, tensor.columns), (tensor.row_count, tensor.row_bytes)
    )


def write(path, quantization, llama_cpp):
    """`llama_cpp` is its source tree, whose models folder has the Llama 3 vocabulary."""
    registry = discover()
    f32 = registry.weight_types["F32"]
    blank = {
        name: Tensor(name=name, shape=shape, type=f32, read=None)
        for name, shape in shapes().items()
    }
    checkpoint = Checkpoint(source=str(path), metadata=settings(), tensors=blank)
    if quantization in registry.quantizations:
        tensors = registry.quantizations[quantization].apply(checkpoint).tensors
    else:  # a type that inferloom reads but cannot write, for every matrix
        only = registry.weight_types[quantization]
        tensors = {k: attrs.evolve(t, type=only) if t.shape[1:] else t for k, t in blank.items()}
    vocabulary = open_vocabulary(llama_cpp, registry)

    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (settings() | vocabulary).items():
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


def open_vocabulary(llama_cpp, registry):
    source = llama_cpp / "models" / "ggml-vocab-llama-bpe.gguf"
    return dict(open_checkpoint(str(source), registry).vocabulary.metadata)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--quantize", default="Q4_0")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source tree")
    options = parser.parse_args()
    write(options.output, options.quantize, options.llama_cpp)


if __name__ == "__main__":
    main()
