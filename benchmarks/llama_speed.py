"""Prompt and decode speed of LLaMA models: `inferloom bench` beside llama.cpp's own benchmarks."""

import json
import platform
import sys

import attrs

import inferloom
from harness import INFERLOOM, Row, llama_program, median_pair, output_of, print_rows, race, wanted
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from llama_models import QUANTIZED, SINGLE_TYPES, model_file

LENGTHS = {"prompt": 512, "decode": 64}
SHORT_LENGTHS = {"prompt": 128, "decode": 16}
DECODE = ("decode",)
BURST = 4


@attrs.frozen
class Job:
    shape: str
    quantization: str
    tests: tuple[str, ...] = ("prompt", "decode")
    depth: int = 0
    sequences: int = 1
    device: str = "cpu"
    lengths: dict[str, int] = LENGTHS

    @property
    def repetitions(self):
        """Neither program warms up, so short runs are repeated and the best one counts."""
        return 3 if self.shape == "SmolLM2" and not self.depth else 1

    def name(self, test):
        details = [
            f" at depth {self.depth:,}" * (self.depth > 0),
            f" of {self.sequences} sequences" * (self.sequences > 1),
            ", AVX2 forced" * (self.device == "avx2"),
        ]
        return f"{self.shape} {self.quantization} {test}{''.join(details)}"

    def flags(self, path, threads):
        """Both programs spell these alike."""
        prompt, decode = (length * (test in self.tests) for test, length in self.lengths.items())
        sizes = ["-p", prompt, "-n", decode, "-d", self.depth, "-r", self.repetitions]
        return ["-m", path, "-t", threads, *sizes, "--no-warmup"]


def jobs(options):
    for name in QUANTIZED:
        yield Job("SmolLM2", name)
    for name in QUANTIZED:
        yield Job("1B", name)
    yield Job("SmolLM2", "F16")
    yield Job("SmolLM2", "BF16", DECODE)
    for name in QUANTIZED:
        yield Job("SmolLM2", name, depth=4096)
    for name in QUANTIZED:
        yield Job("SmolLM2", name, DECODE, sequences=8)
    for name in SINGLE_TYPES:
        yield Job("1B", name, lengths=SHORT_LENGTHS)
    if avx2_bench(options).exists():
        for name in QUANTIZED:
            yield Job("1B", name, device="avx2")
    elif platform.machine() == "x86_64":
        print(f"No rows force AVX2, for want of {avx2_bench(options)}.", file=sys.stderr)


def avx2_bench(options):
    """On a processor with AVX-512, a second build of llama.cpp adds the rows for AVX2."""
    return options.llama_cpp / "build-avx2" / "bin" / "llama-bench"


def our_speeds(job, path, options):
    choices = ["--parallel", job.sequences, "--backend", "cpu", "--device", job.device, "--json"]
    report = json.loads(output_of(*INFERLOOM, "bench", *job.flags(path, options.threads), *choices))
    return {test: max(report[f"{test}_samples"]) for test in job.tests}


def their_speeds(job, path, options):
    program = avx2_bench(options) if job.device == "avx2" else llama_program(options, "llama-bench")
    tests = json.loads(output_of(program, *job.flags(path, options.threads), "-o", "json"))
    return {"prompt" if test["n_prompt"] else "decode": max(test["samples_ts"]) for test in tests}


def their_batched_speed(job, path, options):
    repeated = ",".join([str(job.sequences)] * job.repetitions)
    sizes = ["-c", 2048, "-npp", 1, "-ntg", job.lengths["decode"], "-npl", repeated]
    flags = ["-m", path, "-t", options.threads, *sizes, "--output-format", "jsonl"]
    lines = output_of(llama_program(options, "llama-batched-bench"), *flags).splitlines()
    return {"decode": max(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))}


def measure(job, options):
    path = model_file(options, job.shape, job.quantization)
    peer = their_speeds if job.sequences == 1 else their_batched_speed
    results = race(
        options, lambda: our_speeds(job, path, options), lambda: peer(job, path, options)
    )
    for test in job.tests:
        ours, theirs = (max(speeds[test] for speeds in runs) for runs in results)
        name = job.name(test)
        yield Row(job=name, peer="llama.cpp", unit="tokens/s", ours=ours, theirs=theirs)


def measure_wanted(candidates, options):
    for job in candidates:
        if wanted(options, *map(job.name, job.tests)):
            yield from measure(job, options)


def bytes_read_for_a_token(path):
    """Of a model whose embeddings are also its head."""
    checkpoint = open_checkpoint(path, discover())
    used, count = (checkpoint.config.integer(f"expert{key}_count", 1) for key in ("_used", ""))
    tensors = checkpoint.tensors.values()
    return sum(each.nbytes * (used / count if len(each.shape) == 3 else 1) for each in tensors)


def share_of_bandwidth(name, path, options):
    """A shared machine's memory changes speed within seconds, so each round is a pair of short
    measurements, and the pair with the median ratio counts."""
    weight_bytes = bytes_read_for_a_token(path)
    with inferloom.load(path, backend="cpu", threads=options.threads) as model:

        def decode():
            settings = {"temperature": 0, "ignore_eos": True, "speculate": False}
            bursts = [model.generate([7], max_tokens=1 + BURST, **settings) for _ in range(4)]
            seconds = min(done.usage.generation_seconds for done in bursts)
            return BURST * weight_bytes / seconds

        pairs = [(decode(), model.program.read_bandwidth()) for _ in range(5 * options.rounds)]
    ours, limit = (x / 1e9 for x in median_pair(pairs))
    return Row(job=name, peer="read bandwidth", unit="GB/s", ours=ours, theirs=limit)


def rows(options):
    yield from measure_wanted(jobs(options), options)
    for quantization in QUANTIZED:
        if wanted(options, name := f"1B {quantization} weights read in decode"):
            yield share_of_bandwidth(name, model_file(options, "1B", quantization), options)


if __name__ == "__main__":
    print_rows(rows, __doc__)
