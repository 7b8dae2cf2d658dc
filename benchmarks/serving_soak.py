"""A soak of `inferloom serve` with random models on loopback, for about ten minutes.

    python benchmarks/serving_soak.py [--seconds 420] [--only pairings]

First come the pairings. Each kind of heavy request runs in a phase of its own, with small requests
beside it. Those may wait 0.5 s, or a tenth of what the heavy one takes alone if that is more.

Then comes the mix: waves of clients that stream, leave and send rubbish, with heavy requests among
them. The cache holds a fraction of what is asked for, and the queue is shorter than the number of
clients. Every request must be answered or clearly refused, memory must stay flat, and the cache
must be empty at the end.

Throughout, /health must answer within 0.5 s, and answers must equal those given to a lone client.
The exit code is 1 unless all of that holds. The times mean something only on a quiet machine.
"""

import argparse
import asyncio
import collections
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness import INFERLOOM
from heavy_requests import heavy_requests, send
from serving_client import get, posted, started
from serving_pairings import health_check, pairings, watching_health

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.tiny_models import tiny_bert, tiny_llama, write_gguf

CONTEXT = 768
CACHE_TOKENS = 1024
MAX_REQUESTS = 40
MAX_BODY_BYTES = 1 << 18
ALLOWED_GROWTH = 1.05
PATIENCE_SECONDS = 300

# Large enough that each heavy request of the pairings takes seconds.
PAIRING_GEOMETRY = {"width": 256, "layers": 4, "heads": 4, "feed_forward": 768}
PAIRING_CONTEXT = 4096

BAD_BODIES = [
    (b'{"prompt": "x"', 400),
    (b"\xff\xfe", 400),
    (b"[" * 5000, 400),
    ({"prompt": [10**9]}, 400),
    ({"prompt": "q" * 2 * CONTEXT}, 400),
    ({"prompt": "x", "temperature": "hot"}, 400),
    ({"prompt": "x", "grammar": "root ::= ("}, 400),
    ({"prompt": "q" * MAX_BODY_BYTES}, 413),
]


class Soak:
    def __init__(self, port):
        self.port = port
        self.outcomes = collections.Counter()
        self.rng = random.Random(0)
        self.known = []

    def request(self):
        rng = self.rng
        return {
            "prompt": rng.choice(["", "A shared opening. " * 6]) + rng.randbytes(60).hex(),
            "max_tokens": rng.randint(1, 120),
            "n": rng.choice([1, 1, 1, 2]),
            "seed": rng.getrandbits(31),
            "ignore_eos": True,
        }

    async def call(self, path, body, expected=200):
        """The answer's events, or None if the queue was full."""
        async with posted(self.port, path, body) as get_response:
            response = await get_response()
            if response.status != 200:
                assert (await response.json())["error"]["message"]
            if response.status == 429:
                assert "retry-after" in response.headers
                return None
            assert response.status == expected, (response.status, body)
            if "content-length" not in response.headers:
                return [event async for event in response.events()]
            return [await response.json()] if expected == 200 else []

    async def texts(self, body):
        if (events := await self.call("/v1/completions", body)) is None:
            return None
        choices = [choice for event in events for choice in event["choices"]]
        assert sum(choice["finish_reason"] == "length" for choice in choices) == body["n"]
        return ["".join(c["text"] for c in choices if c["index"] == i) for i in range(body["n"])]

    async def repeat_a_known_request(self):
        body, alone = self.rng.choice(self.known)
        texts = await self.texts(body | {"stream": self.rng.random() < 0.5})
        assert texts in (None, alone), body
        return texts

    async def complete(self):
        return await self.texts(self.request() | {"stream": self.rng.random() < 0.5})

    async def call_a_tool(self):
        number = {"type": "integer", "minimum": 0, "maximum": self.rng.randint(1, 10**6)}
        parameters = {"properties": {"a": number}, "required": ["a"]}
        body = {
            "messages": [{"role": "user", "content": "Go"}],
            "tools": [{"function": {"name": "f", "parameters": parameters}}],
            "tool_choice": {"function": {"name": "f"}},
        }
        events = await self.call("/v1/chat/completions", body)
        assert events is None or events[0]["choices"][0]["finish_reason"] == "tool_calls", events
        return events

    async def embed(self):
        texts = [self.request()["prompt"] for _ in range(3)]
        body = {"model": "decoder", "input": texts, self.rng.randbytes(4).hex(): 1}
        return await self.call("/v1/embeddings", body)

    async def send_a_bad_body(self):
        return await self.call("/completion", *self.rng.choice(BAD_BODIES))

    async def leave_in_mid_answer(self):
        body = self.request() | {"max_tokens": None, "stream": self.rng.random() < 0.5}
        async with posted(self.port, "/v1/completions", body):
            await asyncio.sleep(self.rng.uniform(0, 0.3))
        return []

    async def leave_in_mid_body(self):
        async with posted(self.port, "/completion", b'{"prompt": "', declared=1000):
            await asyncio.sleep(self.rng.uniform(0, 0.1))
        return []

    async def client(self):
        """One action, tried again for as long as the queue is full."""
        actions = [
            *[self.repeat_a_known_request, self.complete, self.leave_in_mid_answer] * 3,
            *[self.call_a_tool, self.embed, self.send_a_bad_body, self.leave_in_mid_body],
        ]
        action = self.rng.choice(actions)
        async with asyncio.timeout(PATIENCE_SECONDS):
            while await action() is None:
                self.outcomes["refused with 429"] += 1
                await asyncio.sleep(self.rng.uniform(0.2, 1))
        self.outcomes[action.__name__.replace("_", " ")] += 1

    async def send_heavy(self, name, calls, alone):
        async with asyncio.timeout(PATIENCE_SECONDS):
            assert (await send(self.port, calls)).answers == alone.answers, name
        self.outcomes[name] += 1

    def metrics(self):
        families = text_string_to_metric_families(get(self.port, "/metrics"))
        totals = collections.defaultdict(float)  # over both models
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] += sample.value
        return dict(totals)


async def waves(soak, server, args):
    """Return the server's memory after each wave, in MB, and the times of /health."""
    for body in (soak.request() for _ in range(32)):
        soak.known.append((body, await soak.texts(body)))
    heavy = heavy_requests(CONTEXT, properties=100, body_bytes=MAX_BODY_BYTES - 1000)
    turns = itertools.cycle(
        [(name, calls, await send(soak.port, calls)) for name, calls in heavy.items()]
    )
    memory = []
    end = time.monotonic() + args.seconds
    async with watching_health(soak.port) as health:
        while len(memory) < len(heavy) or time.monotonic() < end:
            clients = (soak.client() for _ in range(args.clients))
            await asyncio.gather(soak.send_heavy(*next(turns)), *clients)
            await asyncio.sleep(args.rest)
            memory.append(server.memory_info().rss / 1e6)
    return memory, health


def model_flags(folder, context, **geometry):
    models = {
        "decoder": tiny_llama(vocabulary=True, context=context, **geometry),
        "encoder": tiny_bert(vocabulary=True, **geometry | {"layers": 1}),
    }
    flags = ["-t", 1]
    for name, checkpoint in models.items():
        flags += ["-m", write_gguf(checkpoint, Path(folder, f"{name}.gguf")), "-a", name]
    return flags


def report(checks):
    for check, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':>8}  {check}", flush=True)
    return all(checks.values())


def run_pairings(folder, args):
    heavy = heavy_requests(PAIRING_CONTEXT, properties=1500, body_bytes=4 << 20)

    async def run(port):
        async with asyncio.timeout(len(heavy) * (args.pairing_seconds + PATIENCE_SECONDS)):
            return [report(each) async for each in pairings(port, heavy, args.pairing_seconds)]

    flags = model_flags(folder, PAIRING_CONTEXT, **PAIRING_GEOMETRY)
    with started(*INFERLOOM, "serve", *flags) as (_, port):
        return all(asyncio.run(run(port)))


def run_mix(folder, args):
    flags = [*model_flags(folder, CONTEXT), "--cache-tokens", CACHE_TOKENS]
    flags += ["--max-requests", MAX_REQUESTS, "--max-body-bytes", MAX_BODY_BYTES]
    with started(*INFERLOOM, "serve", *flags) as (process, port):
        soak = Soak(port)
        memory, health = asyncio.run(waves(soak, psutil.Process(process.pid), args))
        time.sleep(1)
        metrics = soak.metrics()

    # In the first quarter, caches fill.
    quarter = max(1, len(memory) // 4)
    early, late = (statistics.median(part[:quarter]) for part in (memory[quarter:], memory[::-1]))
    preemptions = metrics["inferloom:preemptions_total"]
    held = metrics["inferloom:cache_tokens_used"]
    sequences = metrics["llamacpp:requests_processing"] + metrics["llamacpp:requests_deferred"]
    checks = {
        f"memory is flat: {early:.1f} MB, then {late:.1f} MB": late <= ALLOWED_GROWTH * early,
        f"the cache ran short: {preemptions:.0f} preemptions": preemptions > 0,
        "the queue ran full": soak.outcomes["refused with 429"] > 0,
        f"nothing is left: {held:.0f} tokens, {sequences:.0f} sequences": held == sequences == 0,
        "the server drained and exited with 0": process.returncode == 0,
    }
    for outcome, count in soak.outcomes.most_common():
        print(f"{count:8,}  {outcome}")
    return report(checks | health_check("the mix", health))


def main():
    parts = {"pairings": run_pairings, "mix": run_mix}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--seconds", type=float, default=420, help="how long the mix lasts")
    parser.add_argument("--pairing-seconds", type=float, default=25, help="and each pairing")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rest", type=float, default=0.2, help="seconds between waves")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        held = [run(folder, args) for name, run in parts.items() if args.only in (None, name)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
