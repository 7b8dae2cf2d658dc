"""The `cuda` backend on the shape of Llama 3 8B, with random weights made on the spot.

Decoding reads every matrix once a token, so it is reported as a share of the card's bandwidth.
"""

import argparse
import functools
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np

import inferloom
from inferloom.registry import discover

DISTINCT_ROWS = 251


class Shape(NamedTuple):
    layers: int = 32
    width: int = 4096
    feed_forward: int = 14_336
    heads: int = 32
    kv_heads: int = 8
    tokens: int = 128_256


def random_model(shape, recipe):
    """Each tensor has the type that the recipe gives it, and repeats a few random rows."""

    @functools.cache
    def distinct_rows(columns, weight_type):
        values = np.random.default_rng(0).normal(0, columns**-0.5, (DISTINCT_ROWS, columns))
        return weight_type.quantize(values.astype(np.float32))

    def tensor(name, size, weight_type):
        def read(start, stop):
            return distinct_rows(size[1], weight_type)[np.arange(start, stop) % DISTINCT_ROWS]

        if len(size) == 1:
            return inferloom.Tensor.from_array(name, np.ones(size))
        return inferloom.Tensor(name=name, shape=size, type=weight_type, read=read)

    width, inner = shape.width, shape.feed_forward
    sizes = dict.fromkeys(("token_embd", "output"), (shape.tokens, width))
    sizes["output_norm"] = (width,)
    for layer in range(shape.layers):
        for names, size in (
            ("attn_norm ffn_norm", (width,)),
            ("attn_q attn_output", (width, width)),
            ("attn_k attn_v", (width // shape.heads * shape.kv_heads, width)),
            ("ffn_gate ffn_up", (inner, width)),
            ("ffn_down", (width, inner)),
        ):
            sizes |= {f"blk.{layer}.{name}": size for name in names.split()}
    settings = {
        "block_count": shape.layers,
        "context_length": 16_384,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    f16 = discover().weight_types["F16"]
    model = inferloom.Checkpoint(
        source="random weights",
        metadata={"general.architecture": "llama"} | {f"llama.{k}": v for k, v in settings.items()},
        tensors={f"{k}.weight": tensor(f"{k}.weight", size, f16) for k, size in sizes.items()},
    )
    typed = discover().quantizations[recipe].apply(model).tensors
    return model.with_tensors({k: tensor(k, each.shape, each.type) for k, each in typed.items()})


def peak_bytes_per_second(device):
    from cupy.cuda import runtime

    kilohertz = runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryClockRate, device)
    bus_bits = runtime.deviceGetAttribute(runtime.cudaDevAttrGlobalMemoryBusWidth, device)
    return 2 * kilohertz * 1000 * bus_bits / 8  # two transfers to a cycle


def seconds_to_generate(model, prompts, count, rounds):
    seconds = []
    for _ in range(1 + rounds):  # the first round compiles kernels and captures graphs
        start = time.perf_counter()
        model.generate(
            prompts, max_tokens=count, temperature=0, ignore_eos=True, reuse_prefix=False
        )
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main(arguments=None, shape=Shape()):  # noqa: B008 (a tuple)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="Q4_K_M", choices=list(discover().quantizations))
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("-p", "--prompt-tokens", type=int, default=8192)
    parser.add_argument("-n", "--tokens", type=int, default=128)
    parser.add_argument("-r", "--rounds", type=int, default=5)
    options = parser.parse_args(arguments)

    checkpoint = random_model(shape, options.type)
    with inferloom.load(checkpoint, backend="cuda", device=f"cuda:{options.device}") as model:
        seconds = functools.partial(seconds_to_generate, model, rounds=options.rounds)
        prefill = options.prompt_tokens / seconds([[1] * options.prompt_tokens], 1)
        decode = options.tokens / seconds([[1]], options.tokens)
        batched = options.batch * options.tokens / seconds([[1]] * options.batch, options.tokens)
        info = model.info
    peak = peak_bytes_per_second(options.device)
    read = decode * (info.weight_bytes - checkpoint.tensors["token_embd.weight"].nbytes)
    print(f"{info.device}, {peak / 1e9:,.0f} GB/s; {info.parameters:,} weights as {options.type}")
    print(f"prefill of {options.prompt_tokens}: {prefill:,.0f} tokens/s")
    print(f"decode of {options.batch} at once: {batched:,.1f} tokens/s")
    print(f"decode: {decode:,.1f} tokens/s, {read / 1e9:,.0f} GB/s")
    print(f"that is {read / peak:.0%} of the bandwidth")


if __name__ == "__main__":
    try:
        main()
    except inferloom.InferloomError as error:
        sys.exit(str(error))
