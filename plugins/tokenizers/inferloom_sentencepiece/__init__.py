"""SentencePiece BPE and Unigram, from GGUF metadata, tokenizer.json or a .model file."""

import inferloom
from inferloom import Vocabulary
from inferloom.tokenizer import Tokenizer, TokenizerKind


def _load(vocabulary: Vocabulary) -> Tokenizer | None:
    from inferloom_sentencepiece._loading import load

    return load(vocabulary)


@inferloom.hookimpl
def inferloom_tokenizers() -> list[TokenizerKind]:
    return [TokenizerKind(name="sentencepiece", load=_load)]
