"""BPE, mostly byte-level, from GGUF metadata, tokenizer.json, vocab.json or a tiktoken file."""

import inferloom
from inferloom import Vocabulary
from inferloom.tokenizer import Tokenizer, TokenizerKind


def _load(vocabulary: Vocabulary) -> Tokenizer | None:
    from inferloom_bpe._loading import load

    return load(vocabulary)


@inferloom.hookimpl
def inferloom_tokenizers() -> list[TokenizerKind]:
    return [TokenizerKind(name="bpe", load=_load)]
