"""For the soak: heavy but legal requests, and the small ones that they must not hold up."""

import asyncio
import hashlib
import json
import random
import time
from typing import NamedTuple

from serving_client import posted

_UNIQUE = "@unique@"
"""Replaced in each request, so that its schema is compiled anew."""


class Call:
    def __init__(self, path, model, **fields):
        self.path = path
        self.body = json.dumps({"model": model, **fields}).encode()


class Outcome(NamedTuple):
    answers: list[bytes]
    seconds: float


async def send(port, calls):
    """Send the calls at once, and each again for as long as the queue is full."""
    started = time.perf_counter()
    answers = await asyncio.gather(*(_answer(port, call) for call in calls))
    return Outcome(answers, time.perf_counter() - started)


async def _answer(port, call):
    body = call.body.replace(_UNIQUE.encode(), random.randbytes(8).hex().encode())
    while True:
        async with posted(port, call.path, body) as get_response:
            response = await get_response()
            data = await response.read()
        if response.status != 429:
            break
        await asyncio.sleep(0.05)
    assert response.status == 200, data[:500]
    # Only choices come with ids and timings. Parsing megabytes here would delay the other probes.
    if call.path.endswith("completions"):
        data = json.dumps(json.loads(data)["choices"]).encode()
    return hashlib.sha256(data).digest()


def _chat(**fields):
    messages = [{"role": "user", "content": "Tell me a story."}]
    common = {"messages": messages, "seed": 1, "cache_prompt": False}
    return Call("/v1/chat/completions", "decoder", **common, **fields)


def _schema(properties):
    member = {"type": "array", "items": {"type": "integer", "minimum": 0}}
    members = {
        f"field_{index}": member | {"items": member["items"] | {"maximum": 1000 + index}}
        for index in range(properties)
    }
    return {"title": _UNIQUE, "type": "object", "properties": members}


def small_requests():
    return {
        "a chat": _chat(max_tokens=8, ignore_eos=True),
        "a chat under a schema": _chat(max_tokens=8, json_schema=_schema(2)),
        "a decoder's embedding": Call("/v1/embeddings", "decoder", input="A cat."),
        "an encoder's embedding": Call("/v1/embeddings", "encoder", input="A cat."),
    }


def heavy_requests(context, *, properties, body_bytes):
    """Each is a list of calls that are sent together. A byte of text is a token."""
    text = random.Random(0).randbytes
    long = {"max_tokens": context // 64, "ignore_eos": True}
    prompts = [text(context // 128).hex() for _ in range(128)]
    many = {"prompt": prompts, "max_tokens": 16, "seed": 1, "cache_prompt": False}
    return {
        "n=64": [_chat(n=64, **long)],
        "beams=64": [_chat(beams=64, **long)],
        "one long embedding": [
            Call("/v1/embeddings", "decoder", input=text(context // 2 - 8).hex())
        ],
        "a list of 2,048 texts": [
            Call("/v1/embeddings", "encoder", input=[text(12).hex() for _ in range(2048)])
        ],
        "a completion of 128 prompts": [Call("/v1/completions", "decoder", **many)],
        "six large schemas": [_chat(max_tokens=8, json_schema=_schema(properties))] * 6,
        "six large bodies": [Call("/detokenize", "decoder", tokens=[100] * (body_bytes // 5))] * 6,
    }
