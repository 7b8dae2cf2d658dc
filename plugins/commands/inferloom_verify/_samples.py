"""The inputs that a model is verified on, and the model's outputs for them."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

import attrs
import numpy as np

from inferloom import Classifier, Model
from inferloom.arrays import Floats
from inferloom.results import ModelInfo

# The reference's token axis is found by its length. Primes are unlikely as a head count or a width.
SHORT_LENGTH = 23
_SHORT_ENCODER_LENGTH = 19
_SHORT_PAIR_LENGTHS = (13, 17, 19, 23, 29, 31)

QUERY = "a fox"
TEXTS = (
    "The quick brown fox didn't jump over 1,234 lazy dogs, so the farmer went home early "
    "and wrote a long letter about the weather to his sister in the city.",
    " leading space, and two  spaces",
    "Ünïcödé, 鰻, русский and 🚀",
    "def f(x):\n\treturn x ** 2  # square\n\n3.14159",
    "UPPER lower MiXeD!!! (brackets) [and] {braces}...",
)

Kind: TypeAlias = Literal[
    "encoder-decoder",
    "decoder",
    "reranker",
    "classifier",
    "last-token classifier",
    "tagger",
    "encoder",
]

_CLASSIFIERS: dict[str, Kind] = {
    "first": "classifier",
    "last": "last-token classifier",
    "each": "tagger",
}


@attrs.frozen(kw_only=True, eq=False)
class Sample:
    inputs: dict[str, list[int]]
    """Under transformers' names."""

    output: Floats | None
    """Of a decoder, only the logits of the last `SHORT_LENGTH` tokens. None where the job gives
    labels, so that the last op's result stands in."""

    @property
    def length(self) -> int:
        return max(map(len, self.inputs.values()))


def kind_of(info: ModelInfo, head: Classifier | None) -> Kind:
    if head is not None:
        return _CLASSIFIERS[head.reads]
    if info.is_encoder_decoder:
        return "encoder-decoder"
    if "generate" in info.jobs:
        return "decoder"
    return "reranker" if "rerank" in info.jobs else "encoder"


def compared_rows(kind: Kind) -> slice:
    """The tokens at which ops are compared, few so that memory does not grow with the input.

    The last ones lie past every window, but a reranker's score is read at the first.
    """
    return slice(SHORT_LENGTH) if kind in ("reranker", "classifier") else slice(-SHORT_LENGTH, None)


def token_ids(model: Model, count: int) -> list[int]:
    """A sentence, and then its tokens at random: a text that repeats would hide a wrong window."""
    rng = np.random.default_rng(0)
    if not len(model.tokenizer):
        return [int(token) for token in rng.integers(3, model.info.vocabulary_size, count)]
    sentence = model.tokenizer.encode(TEXTS[0])
    return [*sentence, *rng.choice(sentence[1:-1], count).tolist()][:count]


def run(model: Model, kind: Kind, length: int, decoder_start_token: int | None) -> Sample:
    """Run the model over `length` tokens, or as near to that as a reranker's pair can get."""
    ids = token_ids(model, length)
    match kind:
        case "encoder-decoder":
            source = ids[:_SHORT_ENCODER_LENGTH] if length == SHORT_LENGTH else ids
            target = [decoder_start_token or 0, *ids[:0:-1]]
            inputs = {"input_ids": source, "decoder_input_ids": target}
            return Sample(inputs=inputs, output=model.logits(target, source=source))
        case "decoder":
            if length > SHORT_LENGTH:  # a new order, or cached tokens would bypass the recorder
                ids = [ids[0], *ids[:0:-1]]
            slices = model.logit_slices(ids, start=length - SHORT_LENGTH)
            return Sample(inputs={"input_ids": ids}, output=np.concatenate(list(slices)))
        case "reranker":
            return _rerank(model, length)
        case "classifier" | "last-token classifier":
            if model.info.is_encoder_decoder:  # which reads its row at an end token
                ids[-1:] = model.tokenizer.suffix_tokens[:1] or ids[-1:]
            elif length > SHORT_LENGTH:
                ids = [ids[0], *ids[:0:-1]]
            model.classify([ids])
            return Sample(inputs={"input_ids": ids}, output=None)
        case "tagger":
            text = _text_of_length(length, lambda text: len(model.tokenizer.encode(text)))
            model.tag(text)
            return Sample(inputs={"input_ids": model.tokenizer.encode(text)}, output=None)
        case "encoder":
            return Sample(inputs={"input_ids": ids}, output=model.token_states(ids))


def _rerank(model: Model, length: int) -> Sample:
    tokenizer = model.tokenizer

    def pair(document: str) -> tuple[list[int], int]:
        first, second = (tokenizer.encode(text, add_special=False) for text in (QUERY, document))
        return tokenizer.encode_pair(first, second)

    document = _text_of_length(length, lambda text: len(pair(text)[0]))
    ids, second_segment = pair(document)
    segments = [int(position >= second_segment) for position in range(len(ids))]
    score = model.rerank(QUERY, [document])[0].score
    inputs = {"input_ids": ids, "token_type_ids": segments}
    return Sample(inputs=inputs, output=np.array([[score]], np.float32))


def _text_of_length(length: int, count_tokens: Callable[[str], int]) -> str:
    if length == SHORT_LENGTH:
        texts = list(_growing_texts(TEXTS[0].split()))
        return next((text for text in texts if count_tokens(text) in _SHORT_PAIR_LENGTHS), texts[0])
    texts = list(_growing_texts(_random_words(length)))
    return texts[max(0, bisect.bisect(texts, length, key=count_tokens) - 1)]


def _growing_texts(words: list[str]) -> Iterator[str]:
    return itertools.accumulate(words, "{} {}".format)


def _random_words(count: int) -> list[str]:
    return [str(word) for word in np.random.default_rng(0).choice(TEXTS[0].split(), count)]
