"""Users at once against `inferloom serve` and against llama-server, on the same GGUF file.

    python benchmarks/serving.py MODEL.gguf --peer llama.cpp/build/bin/llama-server

Each user streams one completion after another, with both servers' default samplers. No two
prompts start alike, so no cache helps. The servers take turns, and each figure is the median of
the rounds. Last, one long prompt arrives among the streams, to see how long it holds them up.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time

import numpy as np

from harness import INFERLOOM
from serving_client import posted, started

# Ordinary tokens in any real vocabulary.
TOKENS = range(1000, 20000)


async def complete(port, seed, prompt_tokens, answer_tokens, times):
    """Add the time of the request to `times`, and then that of each event."""
    body = {
        "prompt": random.Random(seed).choices(TOKENS, k=prompt_tokens),
        "n_predict": answer_tokens,
        "ignore_eos": True,
        "seed": seed,
        "stream": True,
    }
    times.append(time.perf_counter())
    async with posted(port, "/completion", body) as get_response:
        response = await get_response()
        assert response.status == 200, await response.json()
        async for event in response.events():
            times.append(time.perf_counter())
            last = event
    assert last["tokens_predicted"] == answer_tokens, last
    assert last["timings"]["prompt_n"] == prompt_tokens, last
    return times


async def load(port, seeds, users, args):
    async def user():
        sizes = (args.prompt_tokens, args.answer_tokens)
        return [await complete(port, next(seeds), *sizes, []) for _ in range(args.requests)]

    start = time.perf_counter()
    requests = list(itertools.chain(*await asyncio.gather(*(user() for _ in range(users)))))
    seconds = time.perf_counter() - start
    return {
        "tokens a second": len(requests) * args.answer_tokens / seconds,
        "p95 ms to first token": 1000 * np.percentile([t[1] - t[0] for t in requests], 95),
        "median ms between tokens": 1000 * np.median(np.hstack([np.diff(t[1:]) for t in requests])),
    }


async def stall(port, seeds, users, args):
    streams = [[] for _ in range(users - 1)]
    tasks = [
        asyncio.create_task(complete(port, next(seeds), 16, args.context - 32, times))
        for times in streams
    ]
    while min(map(len, streams)) < 4:
        await asyncio.sleep(0.05)
    sent, answered, *_ = await complete(port, next(seeds), args.context - 32, 1, [])
    for task in tasks:
        task.cancel()
    pauses = [np.diff([sent, *(t for t in times if t > sent), answered]) for times in streams]
    return {
        "longest pause beside a long prompt, ms": 1000 * np.hstack(pauses).max(),
        "that prompt's ms to first token": 1000 * (answered - sent),
    }


def report(title, rounds):
    print(f"{title:40}" + "".join(f"{name:>14}" for name in rounds) + f"{'ratio':>8}")
    for figure in rounds["inferloom"][0]:
        ours, peers = (statistics.median(r[figure] for r in each) for each in rounds.values())
        print(f"  {figure:38}{ours:14.1f}{peers:14.1f}{ours / peers:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--peer", required=True, help="a native build of llama-server")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--users", type=int, nargs="+", default=[8])
    parser.add_argument("--requests", type=int, default=2, help="of each user in a round")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--answer-tokens", type=int, default=128)
    parser.add_argument("--context", type=int, default=2048, help="of each slot")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stall", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()

    slots = max(args.users)
    shared = ["-m", args.model, "-t", args.threads, "-np", slots]
    commands = {
        "inferloom": [*INFERLOOM, "serve", *shared, "-c", args.context],
        "llama-server": [args.peer, *shared, "-c", slots * args.context],
    }
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(started(*line))[1] for name, line in commands.items()}
        seeds = {name: itertools.count() for name in ports}

        def compare(title, measure, users, count):
            rounds = {name: [] for name in ports}
            for _, name in itertools.product(range(count), ports):
                rounds[name].append(asyncio.run(measure(ports[name], seeds[name], users, args)))
            report(title, rounds)

        for name, port in ports.items():
            asyncio.run(complete(port, next(seeds[name]), 32, 8, []))
        for users in args.users:
            compare(f"{users} at once", load, users, args.rounds)
        if args.stall and slots > 1:
            compare(f"{slots - 1} streams and one long prompt", stall, slots, 1)


if __name__ == "__main__":
    main()
