"""What many tools cost: their grammar's time, the speed of generation, and the second turn.

    python benchmarks/tool_calls.py ibm-granite/granite-4.0-350m maskbench-sample.jsonl.gz

The tools' parameters are real schemas. Generation with tools alternates with generation from the
same prompt without a grammar, and both go through the default samplers.
"""

import argparse
import gzip
import itertools
import json
import logging
import statistics
import time
from pathlib import Path

import inferloom
from in_process import step_seconds

SCHEMA_CHARACTERS = range(300, 900)
QUESTIONS = {
    "auto": "Do not use a tool. Write a long story about a loom.",
    "required": "Use several of the tools, and fill in all of their arguments with examples.",
}


def real_tools(path, count):
    with gzip.open(path) as lines:
        schemas = (json.loads(line)["schema"] for line in lines)
        fitting = (
            schema
            for schema in schemas
            if schema.get("type") == "object" and len(json.dumps(schema)) in SCHEMA_CHARACTERS
        )
        return [
            {"name": f"tool_{index}", "description": "Stores a record.", "parameters": schema}
            for index, schema in enumerate(itertools.islice(fitting, count))
        ]


def milliseconds(work):
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def report_readiness(model, tools):
    messages = [{"role": "user", "content": QUESTIONS["auto"]}]
    model.prepare(messages, tools=tools[:1])  # builds the vocabulary's trie
    first = milliseconds(lambda: model.check_options("chat", tools=tools))
    copies = [json.loads(json.dumps(tools)) for _ in range(20)]
    again = [milliseconds(lambda c=c: model.check_options("chat", tools=c)) for c in copies]
    whole = [milliseconds(lambda c=c: model.prepare(messages, tools=c)) for c in copies]
    print(
        f"grammar of {len(tools)} tools: {first:.0f} ms at first, "
        f"{statistics.median(again):.1f} ms when they repeat; "
        f"with rendering and tokenizing {statistics.median(whole):.1f} ms"
    )


def report_speed(model, tools, choice, options):
    messages = [{"role": "user", "content": QUESTIONS[choice]}]
    request = model.prepare(messages, tools=tools, tool_choice=choice)
    model.generate(request.tokens, max_tokens=1)
    free, held = [], []
    for seed in range(options.rounds):
        steps = step_seconds(model, request, max_tokens=options.tokens, seed=seed)
        held += steps
        free += step_seconds(
            model, request.tokens, max_tokens=len(steps) + 1, seed=seed, ignore_eos=True
        )
    shares = (average(free) / average(held) for average in (statistics.median, statistics.mean))
    print(
        f"tool_choice={choice}: {next(shares):.1%} of the free speed by the median step and "
        f"{next(shares):.1%} by the mean "
        f"({1 / statistics.median(free):.0f} tokens/s, {len(held)} steps)"
    )


def report_reuse(model, tools):
    messages = [{"role": "user", "content": QUESTIONS["required"]}]
    first = model.chat(
        messages, tools=tools, tool_choice="required", finish_json=True, max_tokens=200, seed=0
    )
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "Stored."} for call in first.tool_calls
    ]
    usage = model.chat([*messages, first.message, *results], tools=tools, max_tokens=1).usage
    print(
        f"second turn: {usage.cached_tokens} of {usage.prompt_tokens} tokens reused; "
        f"the first prompt had {first.usage.prompt_tokens}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("schemas", type=Path, help="MaskBench's, as gzipped JSON lines")
    parser.add_argument("--quantize", default="q8_0")
    parser.add_argument("--template", type=Path, help="to measure another family's format")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tools", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    logging.getLogger("inferloom").setLevel(logging.ERROR)
    tools = real_tools(options.schemas, options.tools)
    template = options.template and options.template.read_text("utf-8")

    with inferloom.load(
        options.model, quantize=options.quantize, threads=options.threads, chat_template=template
    ) as model:
        report_readiness(model, tools)
        for choice in QUESTIONS:
            report_speed(model, tools, choice, options)
        report_reuse(model, tools)


if __name__ == "__main__":
    main()
