"""For `fast_forward`: the tokens of text that a grammar leaves no choice about."""

import codecs

from inferloom.tokenizer import Tokenizer
from inferloom_grammar._automaton import Automaton
from inferloom_grammar._token_index import CONTROL_BYTE, TokenIndex

_MAX_FORCED_BYTES = 256
_TOKENS_TO_RECHECK = 4


def forced_tokens(
    automaton: Automaton, state: int, tokenizer: Tokenizer, token_index: TokenIndex
) -> list[int]:
    """Tokenize the forced text as the tokenizer would.

    The last tokens are held back if a longer token could cover them and run on into the text that
    follows, since the model may prefer that token (token healing).
    """
    forced = _forced_text(automaton, state)
    tokens = tokenizer.encode_continuation(forced) if forced else []
    pieces = [token_index.pieces[token] for token in tokens]
    if not all(pieces) or b"".join(pieces) != forced.encode():  # normalization changed it
        return []
    end = automaton.step(state, forced.encode())
    for index in range(max(len(tokens) - _TOKENS_TO_RECHECK, 0), len(tokens)):
        extensions = token_index.extensions(b"".join(pieces[index:]))
        if any(automaton.step(end, extension) for extension in extensions):
            return tokens[:index]
    return tokens


def _forced_text(automaton: Automaton, state: int) -> str:
    forced = b""
    while len(forced) < _MAX_FORCED_BYTES and not automaton.is_complete(state):
        choices = automaton.next_bytes(state)
        if len(choices) != 1 or choices == CONTROL_BYTE:
            break
        forced, state = forced + choices, automaton.step(state, choices)
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(forced)  # drops a partial character
    except UnicodeDecodeError:  # it starts inside a character
        return ""
