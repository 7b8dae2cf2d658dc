"""Small vocabularies for grammars, and ways to read and to draw texts through a matcher."""

import contextlib
import functools
import gzip
import json
from unittest import mock

import numpy as np
import pytest

import inferloom
import inferloom_grammar
from inferloom_grammar import _automaton, _fallback, _native
from support import assets

ENGINES = {"c": _native, "python": _fallback}
BYTES = [bytes([byte]) for byte in range(256)]

both_engines = pytest.mark.parametrize("engine", ENGINES)


class Pieces(inferloom.Tokenizer):
    """These tokens, then a control token and the end token. It encodes by longest match."""

    def __init__(self, pieces, *, adds_leading_space=False):
        self.pieces = [p.encode() if isinstance(p, str) else p for p in pieces]
        self.ids = {piece: token for token, piece in enumerate(self.pieces)}
        self.eos_token = len(self.pieces) + 1
        self.end_tokens = frozenset({self.eos_token})
        self.control_tokens = frozenset({self.eos_token - 1, self.eos_token})
        self.adds_leading_space = adds_leading_space

    def __len__(self):
        return len(self.pieces) + 2

    def token_bytes(self, token, *, show_special=False):
        return self.pieces[token] if token < len(self.pieces) else b"<x>" * show_special

    def encode_continuation(self, text):
        rest, tokens = text.encode(), []
        while rest:
            piece = next(rest[:n] for n in range(min(len(rest), 40), 0, -1) if rest[:n] in self.ids)
            tokens.append(self.ids[piece])
            rest = rest[len(piece) :]
        return tokens


@contextlib.contextmanager
def using(engine):
    """A tokenizer belongs to the engine that it was first compiled for."""
    module = ENGINES[engine]
    with mock.patch.multiple(_automaton, Automaton=module.Automaton, Trie=module.Trie):
        yield


@functools.cache
def byte_tokenizer(engine="c"):
    return Pieces(BYTES)


def compiled(engine="c", **constraint):
    """For a vocabulary in which each byte is the token with its value."""
    with using(engine):
        return inferloom_grammar.compile(byte_tokenizer(engine), **constraint)


def refusal(**constraint):
    with pytest.raises(inferloom.InferloomError) as caught:
        compiled(**constraint)
    return str(caught.value)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def after(grammar, text):
    matcher = grammar.matcher()
    assert all(map(matcher.accept, text.encode() if isinstance(text, str) else text))
    return matcher


def accepts(grammar, text):
    matcher = grammar.matcher()
    return all(map(matcher.accept, text.encode())) and matcher.is_complete()


def accepts_value(grammar, value):
    return accepts(grammar, json.dumps(value, ensure_ascii=False))


_WEIGHTS = [
    60 if byte in b'"]},' else 8 if byte in b"[{0123456789abc.-" else 1 if 32 < byte < 127 else 0.1
    for byte in range(256)
] + [0, 20]


def draw(grammar, random, max_bytes=400):
    """A sentence drawn byte by byte through the masks, or None if it grew too long."""
    matcher, text = grammar.matcher(), bytearray()
    while len(text) < max_bytes:
        tokens = allowed(matcher)
        assert tokens, f"a dead end after {text}"
        (token,) = random.choices(tokens, [_WEIGHTS[token] for token in tokens])
        assert matcher.accept(token)
        if token >= 256:
            return text.decode()
        text.append(token)
    return None


def shared_cases(name):
    with gzip.open(assets.shared_data(f"{name}.jsonl.gz")) as lines:
        return list(map(json.loads, lines))
