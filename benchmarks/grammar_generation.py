"""Compares the speed of generation with a grammar and without.

    python benchmarks/grammar_generation.py MODEL.gguf right-recursive-json.gbnf

random_models.py writes a model for it. The two kinds of run alternate, and each starts with the
grammar's caches cold.
"""

import argparse
import statistics
from pathlib import Path

import inferloom
from in_process import step_seconds

PROMPT = "Here is JSON:"
SAMPLING = {"top_k": 1000, "repeat_penalty": 1.2}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("grammar", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    grammar = arguments.grammar.read_text("utf-8")

    free, held = [], []
    with inferloom.load(arguments.model, threads=arguments.threads, context=512) as model:
        step_seconds(model, PROMPT, grammar=grammar, max_tokens=8, **SAMPLING)  # builds the trie
        for seed in range(arguments.rounds):
            common = {"max_tokens": arguments.tokens, "seed": seed, **SAMPLING}
            free += step_seconds(model, PROMPT, **common)
            held += step_seconds(model, PROMPT, grammar=f"{grammar}\n# round {seed}", **common)

    for average in (statistics.mean, statistics.median):
        without, with_grammar = 1 / average(free), 1 / average(held)
        print(
            f"by the {average.__name__} step: {without:.2f} tokens/s free, {with_grammar:.2f} with "
            f"the grammar ({with_grammar / without:.1%}; {len(free)} and {len(held)} steps)"
        )


if __name__ == "__main__":
    main()
