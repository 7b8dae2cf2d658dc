"""WordPiece, from GGUF metadata, tokenizer.json or vocab.txt."""

import inferloom
from inferloom import Vocabulary
from inferloom.tokenizer import Tokenizer, TokenizerKind


def _load(vocabulary: Vocabulary) -> Tokenizer | None:
    from inferloom_wordpiece._loading import load

    return load(vocabulary)


@inferloom.hookimpl
def inferloom_tokenizers() -> list[TokenizerKind]:
    return [TokenizerKind(name="wordpiece", load=_load)]
