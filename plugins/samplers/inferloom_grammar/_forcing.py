"""The tokens of text that a grammar leaves no choice about, which is what `fast_forward` skips."""

import codecs

from inferloom.tokenizer import Tokenizer
from inferloom_grammar._engine import Automaton
from inferloom_grammar._vocabulary import Vocabulary

_MAX_FORCED_BYTES = 256
_TOKENS_IN_DOUBT = 4


def forced_tokens(
    automaton: Automaton, state: int, tokenizer: Tokenizer, vocabulary: Vocabulary
) -> list[int]:
    """Tokenized as the model has seen such text, less the end that a longer token might take."""
    forced = _forced_text(automaton, state)
    tokens = tokenizer.encode_continuation(forced) if forced else []
    pieces = [vocabulary.pieces[token] for token in tokens]
    if not all(pieces) or b"".join(pieces) != forced.encode():  # the tokenizer normalizes it
        return []
    end = automaton.step(state, forced.encode())
    for index in range(max(len(tokens) - _TOKENS_IN_DOUBT, 0), len(tokens)):
        extensions = vocabulary.extensions(b"".join(pieces[index:]))
        if any(automaton.step(end, extension) for extension in extensions):
            return tokens[:index]
    return tokens


def _forced_text(automaton: Automaton, state: int) -> str:
    forced = b""
    while len(forced) < _MAX_FORCED_BYTES and not automaton.is_complete(state):
        choices = automaton.next_bytes(state)
        if len(choices) != 1:
            break
        forced, state = forced + choices, automaton.step(state, choices)
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(forced)  # less a cut character
    except UnicodeDecodeError:  # it starts inside a character
        return ""
