"""What a LoRA adapter of rank 16 on every matrix of the 1B shape costs, with one or many loaded."""

import re
import time

import numpy as np

import inferloom
from harness import Row, median_pair, print_rows, wanted
from inferloom import Checkpoint, Tensor
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from llama_models import model_file

RANK, BURST, PROMPT = 16, 8, 256


def random_adapter(base, seed):
    rng, tensors = np.random.default_rng(seed), {}
    for name, matrix in base.tensors.items():
        if re.fullmatch(r"blk\..*(?<!norm)\.weight", name):
            for factor, shape in (("a", (RANK, matrix.columns)), ("b", (matrix.row_count, RANK))):
                values = 0.01 * rng.standard_normal(shape, np.float32)
                tensors[f"{name}.lora_{factor}"] = Tensor.from_array(name, values)
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    keys["general.architecture"] = base.architecture
    return Checkpoint(source=f"adapter {seed}", metadata=keys, tensors=tensors)


def decode_speed(model, adapter):
    done = model.generate(
        [1], max_tokens=BURST + 1, temperature=0, ignore_eos=True, adapter=adapter
    )
    return done.usage.decode_steps / done.usage.generation_seconds


def prompt_speed(model, adapter):
    began = time.perf_counter()
    model.generate(range(PROMPT), max_tokens=1, reuse_prefix=False, adapter=adapter)
    return PROMPT / (time.perf_counter() - began)


JOBS = {  # quantization, adapters, what is timed, pairs a round
    "1B Q8_0 decode with an adapter": ("Q8_0", 1, decode_speed, 9),
    "1B Q8_0 decode with one of 16 adapters": ("Q8_0", 16, decode_speed, 9),
    "1B Q4_0 decode with one of 16 adapters": ("Q4_0", 16, decode_speed, 9),
    "1B Q8_0 prompt with an adapter": ("Q8_0", 1, prompt_speed, 1),
}


def rows(options):
    for job, (quantization, count, speed, pairs) in JOBS.items():
        if not wanted(options, job):
            continue
        base = open_checkpoint(model_file(options, "1B", quantization), discover())
        adapters = {str(seed): random_adapter(base, seed) for seed in range(count)}
        with inferloom.load(base, threads=options.threads, adapters=adapters) as model:
            runs = [
                [speed(model, name) for name in ("0", None)]
                for _ in range(1 + pairs * options.rounds)
            ]
        ours, theirs = median_pair(runs[1:])
        peer = "inferloom without it"
        yield Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
