"""The `bench` command: llama-bench's method, through the public API."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np

import inferloom
from inferloom import Completion
from inferloom.errors import ContextOverflow
from inferloom.registry import Registry
from inferloom_command_kit import (
    ModelOptions,
    command,
    json_flag,
    load_model,
    model_flags,
    print_json,
    print_line,
    progress_bar,
    table,
)
from inferloom_commands._profile import check_can_profile, take_profiles

_WARM_UP_STEPS = 2


class Bench:
    """Times `sequences` at once, each of which has `depth` tokens in the KV cache already."""

    def __init__(self, model: inferloom.Model, sequences: int, depth: int):
        self.model, self.sequences, self.depth = model, sequences, depth
        self._rng = np.random.default_rng(0)
        self._prefixes = [self._random_tokens(depth) for _ in range(sequences)]
        if depth:
            self._generate(self._prefixes, 1)

    def prefill_speed(self, count: int) -> float:
        prompts = [prefix + self._random_tokens(count) for prefix in self._prefixes]
        started = time.perf_counter()
        if "generate" in self.model.info.jobs:
            usages = [done.usage for done in self._generate(prompts, 1)]
            computed = sum(usage.prompt_tokens - usage.cached_tokens for usage in usages)
        else:
            self.model.embed(prompts)
            computed = count * self.sequences
        return computed / (time.perf_counter() - started)

    def decode_speed(self, count: int) -> float:
        """The prefill gives the first token, so the clock starts after it."""
        prompts = [prefix + self._random_tokens(1) for prefix in self._prefixes]
        usages = [done.usage for done in self._generate(prompts, count + 1)]
        first = min(usage.prompt_seconds for usage in usages)
        last = max(usage.prompt_seconds + usage.generation_seconds for usage in usages)
        return count * self.sequences / (last - first)

    def _generate(self, prompts: list[list[int]], count: int) -> list[Completion]:
        return self.model.generate(
            prompts,
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            speculate=False,
            # Timed tokens are random, so only the `depth` prefix can hit the prefix cache.
            reuse_prefix=self.depth > 0,
        )

    def _random_tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._rng.integers(self.model.info.vocabulary_size, size=count).tolist()
        return tokens


def _count(*names: str, default: int, help: str, minimum: int = 0) -> Callable[[Any], Any]:
    kind = click.IntRange(min=minimum)
    return click.option(
        *names, type=kind, default=default, show_default=True, metavar="N", help=help
    )


def build(registry: Registry) -> click.Command:
    @command("bench", "-m HuggingFaceTB/SmolLM2-135M-Instruct --quantize Q8_0 -p 512 -n 64 -t 2")
    @_count("-p", "--n-prompt", default=512, help="Tokens in the prefill test; 0 leaves it out.")
    @_count("-n", "--n-gen", default=128, help="Tokens in the decode test; 0 leaves it out.")
    @_count("-d", "--depth", "--n-depth", default=0, help="Tokens in the KV cache at the start.")
    @_count("-r", "--repetitions", default=5, minimum=1, help="Timed runs of each test.")
    @click.option("--warmup/--no-warmup", default=True, help="Run each test first, untimed.")
    @click.option("--profile", is_flag=True, help="Run each test once more, and time every op.")
    @json_flag
    @model_flags()
    def bench(
        model_options: ModelOptions,
        n_prompt: int,
        n_gen: int,
        depth: int,
        repetitions: int,
        warmup: bool,
        profile: bool,
        as_json: bool,
    ) -> None:
        """Measure tokens a second on random token ids, as llama-bench does.

        With --parallel N, that many sequences run together and their speeds are summed.
        An encoder has only the prefill test.
        """
        if not n_prompt and not n_gen:
            raise click.UsageError("With -p 0 and -n 0 there is nothing to measure.")
        sequences = model_options.keywords.get("parallel", 1)
        with load_model(model_options, registry) as model:
            info = model.info
            n_gen = n_gen if "generate" in info.jobs else 0
            _check_fit(model, n_prompt, n_gen, depth)
            if profile:
                check_can_profile(model)
            runner = Bench(model, sequences, depth)

            def measure(test: Callable[[int], float], count: int, warm_up: int) -> list[float]:
                if count and warmup:
                    test(warm_up)
                runs = range(repetitions if count else 0)
                return [test(count) for _ in progress_bar(iterable=runs, unit="run", leave=False)]

            prompt = measure(runner.prefill_speed, n_prompt, n_prompt)
            decode = measure(runner.decode_speed, n_gen, min(n_gen, _WARM_UP_STEPS))
            tests = [
                ("prompt", runner.prefill_speed, n_prompt),
                ("decode", runner.decode_speed, n_gen),
            ]
            runs = {name: functools.partial(test, count) for name, test, count in tests if count}
            profiles = take_profiles(model, runs) if profile else None

        if as_json:
            setting = {
                "model": info.source,
                "backend": info.backend,
                "device": info.device,
                "threads": model_options.keywords.get("threads"),
                "parallel": sequences,
                "depth": depth,
            }
            figures = _figures("prompt", n_prompt, prompt) | _figures("decode", n_gen, decode)
            print_json(setting | figures | (profiles.record() if profiles else {}))
            return
        suffix = f" at depth {depth}" if depth else ""
        if sequences > 1:
            suffix += f" x {sequences}"
        rows = [
            [f"{name} {count}{suffix}", info.backend, info.device, _mean_and_deviation(speeds)]
            for name, count, speeds in (("prompt", n_prompt, prompt), ("decode", n_gen, decode))
            if speeds
        ]
        print_line(table([["test", "backend", "device", "tokens a second"], *rows]), end="")
        if profiles:
            print_line(profiles.text(), end="")

    return bench


def _check_fit(model: inferloom.Model, n_prompt: int, n_gen: int, depth: int) -> None:
    info = model.info
    is_decoder = "generate" in info.jobs and not info.is_encoder_decoder
    if depth and not is_decoder:
        raise click.UsageError(f"-d needs a decoder-only model, which {info.source} is not.")
    if not n_prompt and not n_gen:
        raise click.UsageError(f"{info.source} cannot generate, so it needs -p above 0.")
    needed = depth + max(n_prompt + 1 if is_decoder else n_prompt, n_gen + 2)
    if needed > info.context:
        raise ContextOverflow(
            f"These tests need a context of {needed}, but it is {info.context}. "
            "Lower -p, -n or -d, or raise -c."
        )


def _figures(test: str, count: int, speeds: list[float]) -> dict[str, Any]:
    return {
        f"{test}_tokens": count,
        f"{test}_tokens_per_second": statistics.mean(speeds) if speeds else None,
        f"{test}_samples": speeds,
    }


def _mean_and_deviation(speeds: list[float]) -> str:
    deviation = f" ± {statistics.stdev(speeds):,.1f}" if len(speeds) > 1 else ""
    return f"{statistics.mean(speeds):,.1f}{deviation}"
