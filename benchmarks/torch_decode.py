"""Greedy decoding on the CPU in float32: the `torch` backend beside transformers."""

import argparse
import statistics
import time

import torch
import transformers

import inferloom


def tokens_per_second(generate, count):
    """The time of the prompt and its first token is measured apart, and taken off."""
    seconds = []
    for wanted in (1, 1 + count):
        start = time.perf_counter()
        generate(wanted)
        seconds.append(time.perf_counter() - start)
    return count / (seconds[1] - seconds[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-n", "--tokens", type=int, default=48)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    peer = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = inferloom.load(options.model, backend="torch", quantize="F32", threads=options.threads)
    prompt = model.tokenizer.encode("Once upon a time, in a village by the sea,")

    def ours(count):
        model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True, reuse_prefix=False)

    def theirs(count):
        ids = torch.tensor([prompt])
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    with model:
        ours(2), theirs(2)
        rounds = [
            [tokens_per_second(generate, options.tokens) for generate in (ours, theirs)]
            for _ in range(options.rounds)
        ]
    our_speed, their_speed = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
    print(f"inferloom torch {our_speed:6.1f} tokens/s")
    print(f"transformers    {their_speed:6.1f} tokens/s")
    print(f"ratio           {our_speed / their_speed:6.2f}")


if __name__ == "__main__":
    main()
