"""t5-small translating and BART summarizing, text to text: Q8_0 beside CTranslate2's int8.

The two round differently, so they would end their answers at different places. To give them the
same work, every answer is made to have the same length.
"""

import functools

import inferloom
from harness import Row, print_rows, wanted
from in_process import least_seconds, q8_0_file, sentences, timed

T5_SMALL = "google-t5/t5-small"
BART = "facebook/bart-large-cnn"
ANSWER_TOKENS = 32
ARTICLE_SENTENCES = 12
JOBS = {  # inputs, beams
    T5_SMALL: {
        "t5-small Q8_0, one sentence": (1, 1),
        "t5-small Q8_0, batch of 32": (32, 1),
        "t5-small Q8_0, 4 beams": (1, 4),
        "t5-small Q8_0, 4 beams, batch of 8": (8, 4),
    },
    BART: {
        "bart-large-cnn Q8_0, one article": (1, 1),
        "bart-large-cnn Q8_0, 4 beams": (1, 4),
        "bart-large-cnn Q8_0, 4 beams, batch of 4": (4, 4),
    },
}


def prompts_for(repository, count):
    if repository == T5_SMALL:
        return [f"translate English to German: {text}" for text in sentences(count)]
    texts = sentences(count * ARTICLE_SENTENCES)
    return [" ".join(texts[first::count]) for first in range(count)]


def our_answers(model, prompts, beams):
    lengths = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    answers = model.generate(prompts, beams=beams, **lengths)
    assert {len(answer.tokens) for answer in answers} == {ANSWER_TOKENS}
    return [answer.text for answer in answers]


def load_peer(options, repository, no_repeat_ngram_size):
    import ctranslate2

    import tokenizers

    folder = options.cache / f"{repository.rpartition('/')[2]}-ctranslate2"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        converter = ctranslate2.converters.TransformersConverter(repository)
        converter.convert(str(partial), quantization="int8", force=True)
        partial.rename(folder)
    peer = ctranslate2.Translator(str(folder), compute_type="int8", intra_threads=options.threads)
    tokenizer = tokenizers.Tokenizer.from_pretrained(repository)

    def their_answers(prompts, beams):
        results = peer.translate_batch(
            [tokenizer.encode(prompt).tokens for prompt in prompts],
            beam_size=beams,
            no_repeat_ngram_size=no_repeat_ngram_size,
            min_decoding_length=ANSWER_TOKENS,
            max_decoding_length=ANSWER_TOKENS,
        )
        answers = [result.hypotheses[0] for result in results]
        assert set(map(len, answers)) == {ANSWER_TOKENS}
        return [tokenizer.decoder.decode(answer) for answer in answers]

    return their_answers


def rows(options):
    for repository, sizes in JOBS.items():
        if jobs := {job: sizes[job] for job in sizes if wanted(options, job)}:
            yield from rows_of(options, repository, jobs)


def rows_of(options, repository, jobs):
    with inferloom.load(q8_0_file(options, repository), threads=options.threads) as model:
        their_answers = load_peer(options, repository, model.defaults["no_repeat_ngram_size"])
        for job, (count, beams) in jobs.items():
            prompts = prompts_for(repository, count)
            runners = [
                timed(
                    functools.partial(answers, prompts, beams),
                    3 if count == 1 and repository == T5_SMALL else 1,
                )
                for answers in (functools.partial(our_answers, model), their_answers)
            ]
            ours, theirs = (count * ANSWER_TOKENS / s for s in least_seconds(options, *runners))
            peer = "CTranslate2 int8"
            yield Row(job=job, peer=peer, unit="tokens/s", ours=ours, theirs=theirs)


if __name__ == "__main__":
    print_rows(rows, __doc__)
