"""Times the masks of GBNF grammars for JSON over a long document, beside llguidance.

    python benchmarks/grammar_masks.py json.gbnf --tokenizer llama3/tokenizer.model

Each grammar starts cold and reads one document. A step is one mask and one accepted token.
"""

import argparse
import json
import random
from pathlib import Path

import llguidance.gbnf_to_lark
import numpy as np

import inferloom
import inferloom_grammar
from grammar_schemas import CLOCKS, Inferloom, Llguidance

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dogs,", "42", "times!"]
STEPS = 5200


def random_value(source, depth):
    """Only what the narrowest JSON grammars allow: nothing empty, no signs, plain ASCII."""
    kind, count = source.random(), source.randint(1, 4)
    if depth and kind < 0.25:
        return {source.choice(WORDS): random_value(source, depth - 1) for _ in range(count)}
    if depth and kind < 0.45:
        return [random_value(source, depth - 1) for _ in range(count)]
    if kind < 0.8:
        return " ".join(source.choices(WORDS, k=2 * count))
    return source.choice([True, None, source.randrange(10**6)])


def step_times(step, tokens, clock):
    times = []
    for token in tokens:
        began = clock()
        accepted = step(token)
        times.append((clock() - began) / 1e3)
        assert accepted, f"token {len(times)} was refused"
    return np.array(times)


def report(name, times):
    early, late = times[:100].mean(), times[4950:5050].mean()
    print(
        f"  {name:42} mean {times.mean():7.1f} µs   p99 {np.percentile(times, 99):6.0f}"
        f"   around token 50 {early:7.1f}   around token 5,000 {late:7.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("grammars", nargs="+", type=Path)
    parser.add_argument("--tokenizer", required=True, action="append", help="may be repeated")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    arguments = parser.parse_args()
    clock, source = CLOCKS[arguments.clock], random.Random(0)
    document = json.dumps({"items": [random_value(source, 5) for _ in range(600)]})

    for path in arguments.tokenizer:
        tokenizer = inferloom.load_tokenizer(path)
        began = clock()
        ours = Inferloom(tokenizer)
        print(f"{len(tokenizer):,} tokens; the trie took {(clock() - began) / 1e9:.2f} s")
        peer = Llguidance(tokenizer)
        tokens = tokenizer.encode_continuation(document)[:STEPS]
        for file in arguments.grammars:
            grammar = file.read_text("utf-8")
            matcher = inferloom_grammar.compile(tokenizer, grammar=grammar).matcher()
            report(f"{file.name}, inferloom", step_times(ours.start(matcher), tokens, clock))
            lark = llguidance.gbnf_to_lark.gbnf_to_lark(grammar)
            matcher = llguidance.LLMatcher(peer.tokenizer, lark, log_level=0)
            report(f"{file.name}, llguidance", step_times(peer.start(matcher), tokens, clock))

        letters = tokenizer.encode_continuation("abcdefghij" * 4000)[:STEPS]
        for bound in ("*", "{0,50000}"):
            matcher = inferloom_grammar.compile(tokenizer, regex=f"[a-z]{bound}").matcher()
            report(f"[a-z]{bound}, inferloom", step_times(ours.start(matcher), letters, clock))


if __name__ == "__main__":
    main()
