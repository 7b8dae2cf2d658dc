"""t5-small from English to German, text to text: Q8_0 beside CTranslate2's int8.

The two round differently, so they would end their answers at different places. To give them the
same work, every answer is made to have the same length.
"""

import functools

import inferloom
from harness import Row, print_rows, wanted
from in_process import least_seconds, q8_0_file, sentences, timed

T5_SMALL = "google-t5/t5-small"
ANSWER_TOKENS = 32
JOBS = {  # sentences, beams
    "t5-small Q8_0, one sentence": (1, 1),
    "t5-small Q8_0, batch of 32": (32, 1),
    "t5-small Q8_0, 4 beams": (1, 4),
    "t5-small Q8_0, 4 beams, batch of 8": (8, 4),
}


def our_answers(model, prompts, beams):
    answers = model.generate(
        prompts, beams=beams if beams > 1 else None, max_tokens=ANSWER_TOKENS, ignore_eos=True
    )
    assert {len(answer.tokens) for answer in answers} == {ANSWER_TOKENS}
    return [answer.text for answer in answers]


def load_peer(options):
    import ctranslate2

    import tokenizers

    folder = options.cache / "t5-small-ctranslate2"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        converter = ctranslate2.converters.TransformersConverter(T5_SMALL)
        converter.convert(str(partial), quantization="int8", force=True)
        partial.rename(folder)
    peer = ctranslate2.Translator(str(folder), compute_type="int8", intra_threads=options.threads)
    tokenizer = tokenizers.Tokenizer.from_pretrained(T5_SMALL)

    def their_answers(prompts, beams):
        results = peer.translate_batch(
            [tokenizer.encode(prompt).tokens for prompt in prompts],
            beam_size=beams,
            min_decoding_length=ANSWER_TOKENS,
            max_decoding_length=ANSWER_TOKENS,
        )
        answers = [result.hypotheses[0] for result in results]
        assert set(map(len, answers)) == {ANSWER_TOKENS}
        return [tokenizer.decoder.decode(answer) for answer in answers]

    return their_answers


def rows(options):
    jobs = {job: sizes for job, sizes in JOBS.items() if wanted(options, job)}
    if not jobs:
        return
    their_answers = load_peer(options)
    with inferloom.load(q8_0_file(options, T5_SMALL), threads=options.threads) as model:
        for job, (count, beams) in jobs.items():
            prompts = [f"translate English to German: {text}" for text in sentences(count)]
            runners = [
                timed(functools.partial(answers, prompts, beams), 3 if count == 1 else 1)
                for answers in (functools.partial(our_answers, model), their_answers)
            ]
            ours, theirs = (count * ANSWER_TOKENS / s for s in least_seconds(options, *runners))
            peer = "CTranslate2 int8"
            yield Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs, goal=1.3)


if __name__ == "__main__":
    print_rows(rows, __doc__)
