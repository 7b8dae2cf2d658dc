"""SmolLM2-360M with the 135M as its draft: beside itself alone, and beside llama.cpp with both."""

import contextlib
import functools
import time

import httpx

import inferloom
from harness import Row, llama_program, median_pair, print_rows, wanted
from in_process import SETTLE_SECONDS, timed
from llama_models import model_file
from serving_client import HOST, started

ANSWER_TOKENS = 96
QUESTIONS = [
    "Explain in a paragraph why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Give me a recipe for pancakes.",
    "Write a short email that asks my landlord to repair the heating.",
]
# Almost any token may come, so almost every guess is wrong.
NOISE = {"temperature": 50, "min_p": 0, "top_p": 1, "top_k": 0, "seed": 1, "ignore_eos": True}
JOB = "SmolLM2-360M F16 with a draft"


def ask_all(model, options, speculate):
    limits = {"max_tokens": ANSWER_TOKENS, "reuse_prefix": False, "speculate": speculate}
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    return [model.chat(chat, **limits, **options).tokens for chat in chats]


def speed_of(model, options, speculate, expected):
    def answer():
        assert ask_all(model, options, speculate) == expected, "the draft changed an answer"

    return sum(map(len, expected)) / timed(answer)()


@contextlib.contextmanager
def llama_server(options, target, draft):
    flags = ["-m", target, "-md", draft, "--spec-type", "draft-simple"]
    flags += ["-t", options.threads, "-td", options.threads, "-c", 2048, "-np", 1]
    with (
        started(llama_program(options, "llama-server"), *flags) as (_, port),
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=600, trust_env=False) as client,
    ):
        ask_llama(client)  # a warm-up, as inferloom has in finding the expected answers
        yield client


def ask_llama(client):
    """Return the number of tokens in all the answers."""
    tokens = 0
    for question in QUESTIONS:
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0}
        body |= {"max_tokens": ANSWER_TOKENS, "cache_prompt": False}
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        assert reply["timings"]["draft_n"], "llama.cpp used no draft"
        tokens += reply["usage"]["completion_tokens"]
    return tokens


def llama_speed(client):
    time.sleep(SETTLE_SECONDS)
    began = time.perf_counter()
    return ask_llama(client) / (time.perf_counter() - began)


def rows(options):
    alone = "inferloom without it"
    jobs = [
        (f"{JOB}, chats", {"temperature": 0}, alone),
        (f"{JOB}, wrong guesses", NOISE, alone),
        (f"{JOB} on both sides", {"temperature": 0}, "llama.cpp"),
    ]
    for job, choices, peer in jobs:
        if not wanted(options, job):
            continue
        target = model_file(options, "SmolLM2-360M", "F16")
        draft = model_file(options, "SmolLM2", "Q4_0")
        with contextlib.ExitStack() as stack:
            model = stack.enter_context(
                inferloom.load(target, draft=draft, threads=options.threads)
            )
            expected = ask_all(model, choices, speculate=False)
            speed = functools.partial(speed_of, model, choices, expected=expected)
            peer_speed = functools.partial(speed, False)
            if peer != alone:
                client = stack.enter_context(llama_server(options, target, draft))
                peer_speed = functools.partial(llama_speed, client)
            ours, theirs = median_pair([(speed(True), peer_speed()) for _ in range(options.rounds)])
        yield Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
