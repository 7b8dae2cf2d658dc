"""Prompt lookup beside plain decoding, timed from the call to the whole answer."""

import functools

import inferloom
from harness import Row, median_pair, print_rows, wanted
from in_process import sentences, timed
from llama_models import model_file

ANSWER_TOKENS = 160
STORY = "Write a story about a lighthouse keeper."
# Runs of these recur by chance and then go on differently, so guesses are run and fail.
DIGITS = {"regex": "[0-3]{160}", "temperature": 50, "min_p": 0, "top_p": 1, "seed": 1}


def jobs():
    """Each job's request and options."""
    copying = f"Repeat this text word for word.\n\n{' '.join(sentences(107)[100:])}"
    return {
        "SmolLM2 Q8_0 speculation, copying a text": (copying, {"temperature": 0}),
        "SmolLM2 Q8_0 speculation, inventing a story": (STORY, {"seed": 1}),
        "SmolLM2 Q8_0 speculation, random digits": ("Write random digits.", DIGITS),
    }


def measure(options, model, request, choices):
    answers = set()

    def answer(speculate):
        messages = [{"role": "user", "content": request}]
        limits = {"max_tokens": ANSWER_TOKENS, "reuse_prefix": False}
        answers.add(tuple(model.chat(messages, speculate=speculate, **limits, **choices).tokens))

    # A loss of 3% is less than the noise between two runs, so it takes many pairs to show.
    runners = [timed(functools.partial(answer, speculate)) for speculate in (True, False)]
    pairs = [[run() for run in runners] for _ in range(5 * options.rounds)]
    assert len(answers) == 1, "speculation changed the answer"
    return median_pair([[len(*answers) / seconds for seconds in pair] for pair in pairs])


def rows(options):
    for job, (request, choices) in jobs().items():
        if wanted(options, job):
            path = model_file(options, "SmolLM2", "Q8_0")
            with inferloom.load(path, threads=options.threads) as model:
                ours, theirs = measure(options, model, request, choices)
            peer = "inferloom without it"
            yield Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
