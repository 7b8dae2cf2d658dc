"""Replays MaskBench's schemas through inferloom and llguidance, side by side.

    python benchmarks/grammar_schemas.py SAMPLE.jsonl.gz --tokenizer llama3/tokenizer.model

A schema is right if every valid instance is accepted and every invalid one refused. A step is one
mask and one accepted token, through each library's Python API. Every fourth schema was held out
while inferloom was tuned, and is reported on its own as well.
"""

import argparse
import gzip
import json
import logging
import time

import llguidance
import llguidance.numpy
import numpy as np

import inferloom
import inferloom_grammar

CLOCKS = {"wall": time.perf_counter_ns, "cpu": time.thread_time_ns}


class Refused(Exception):
    pass


class Inferloom:
    name = "inferloom"

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        inferloom_grammar.compile(tokenizer, regex="")  # builds the trie

    def compile(self, schema):
        try:
            return inferloom_grammar.compile(self.tokenizer, json_schema=schema).matcher()
        except inferloom.InferloomError as error:
            raise Refused(error) from None

    def start(self, compiled):
        matcher = compiled.fork()

        def step(token):
            return matcher.mask()[token >> 5] >> (token & 31) & 1 and matcher.accept(token)

        return step


class Llguidance:
    name = "llguidance"

    def __init__(self, tokenizer):
        class Vocabulary:
            eos_token_id, bos_token_id = tokenizer.eos_token, tokenizer.bos_token
            special_token_ids = sorted(tokenizer.control_tokens)
            tokens = tuple(
                tokenizer.token_bytes(t, show_special=True) for t in range(len(tokenizer))
            )

            def __call__(self, text):
                return tokenizer.encode_continuation(
                    text if isinstance(text, str) else text.decode()
                )

        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary()))
        self.mask = llguidance.numpy.allocate_token_bitmask(1, len(tokenizer))

    def compile(self, schema):
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        except ValueError as error:
            raise Refused(error) from None
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise Refused(matcher.get_error())
        return matcher

    def start(self, compiled):
        # A reset keeps the states that its lexer has built, as inferloom's matchers share theirs.
        compiled.reset()
        mask, words = self.mask, self.mask[0].view(np.uint32)
        address, size = mask.ctypes.data, mask.nbytes

        def step(token):
            compiled.unsafe_compute_mask_ptr(address, size)
            return words[token >> 5] >> (token & 31) & 1 and compiled.consume_token(token)

        return step


def replay(engine, case, instances, clock):
    """Returns the outcome, a note on it, the compile time, and each instance's step times."""
    began = clock()
    try:
        compiled = engine.compile(case["schema"])
    except Refused as error:
        return "refused", str(error), None, []
    compile_time, outcome, note, times = clock() - began, "right", "", []
    for test, tokens in zip(case["tests"], instances, strict=True):
        step, accepted = engine.start(compiled), True
        times.append([])
        for token in tokens:
            began = clock()
            accepted = step(token)
            times[-1].append(clock() - began)
            if not accepted:
                break
        if bool(accepted) != test["valid"] and outcome != "invalid accepted":
            outcome = "invalid accepted" if accepted else "valid refused"
            note = tokens[: len(times[-1])][-25:]
    return outcome, note, compile_time, times


def report(title, results):
    print(f"\n{title}\n{'':11} right  refused  valid refused  invalid accepted", end="")
    print("  step µs: mean    p50    p99  first instance: mean    p99  compile p50 ms")
    for name, rows in results.items():
        outcomes = [row[0] for row in rows]
        right, refused, missed, invalid = map(
            outcomes.count, ("right", "refused", "valid refused", "invalid accepted")
        )
        steps = np.array([t for row in rows for times in row[3] for t in times]) / 1e3
        first = np.array([t for row in rows for times in row[3][:1] for t in times]) / 1e3
        compiles = [row[2] / 1e6 for row in rows if row[2] is not None]
        print(
            f"{name:11}{right:6}{refused:9}{missed:15}{invalid:18}{steps.mean():15.1f}"
            f"{np.median(steps):7.1f}{np.percentile(steps, 99):7.0f}{first.mean():22.1f}"
            f"{np.percentile(first, 99):7.0f}{np.median(compiles):16.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample", help="JSON lines of name, schema and tests, gzipped")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--part", choices=["all", "tuning", "held-out"], default="all")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--alone", action="store_true", help="leave llguidance out")
    parser.add_argument("--verbose", action="store_true", help="say what inferloom gets wrong")
    arguments = parser.parse_args()
    logging.getLogger("inferloom").setLevel(logging.ERROR)

    tokenizer = inferloom.load_tokenizer(arguments.tokenizer)
    engines = [Inferloom(tokenizer), *([] if arguments.alone else [Llguidance(tokenizer)])]
    parts = {part: {engine.name: [] for engine in engines} for part in ("tuning", "held-out")}
    with gzip.open(arguments.sample) as lines:
        for index, case in enumerate(map(json.loads, lines)):
            part = "held-out" if index % 4 == 3 else "tuning"
            if arguments.part not in ("all", part):
                continue
            texts = (json.dumps(test["data"], ensure_ascii=False) for test in case["tests"])
            instances = [[*tokenizer.encode_continuation(t), tokenizer.eos_token] for t in texts]
            for engine in engines:
                row = replay(engine, case, instances, CLOCKS[arguments.clock])
                parts[part][engine.name].append(row)
            outcome, note, *_ = parts[part]["inferloom"][-1]
            if arguments.verbose and outcome != "right":
                print(
                    case["name"],
                    outcome,
                    note if outcome == "refused" else repr(tokenizer.decode(note)),
                )

    tuning, held_out = parts.values()
    parts["all"] = {name: tuning[name] + held_out[name] for name in tuning}
    for part, results in parts.items():
        if arguments.part in ("all", part):
            report(f"{part}: {len(results['inferloom'])} schemas", results)


if __name__ == "__main__":
    main()
