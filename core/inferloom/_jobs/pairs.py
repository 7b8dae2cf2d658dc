"""The tokens of two texts that a model reads together."""

import functools
import re
from collections.abc import Callable

from inferloom._graph.architecture import PairPrompt
from inferloom._jobs.setup import Setup
from inferloom._jobs.single_pass import TOO_LONG
from inferloom.errors import InvalidInput

_Starts = Callable[[int], list[int]]
"""Gives the first so many ids of a text."""

_SLOT = re.compile(r"\{(instruction|query|document)\}")


class JoinedPairs:
    """One text with each of several others, between the tokenizer's separators."""

    def __init__(self, setup: Setup, first: str, *, truncate: bool):
        self._setup, self._truncate = setup, truncate
        self._room = max(0, setup.info.context - len(setup.tokenizer.encode_pair([], [])[0]))
        self._first_start = _starts_of(setup, first)
        self._first = self._first_start(self._room) if truncate else _encode(setup, first)

    def tokens(self, second: str) -> tuple[list[int], int]:
        """The ids, and where segment 1 starts."""
        setup = self._setup
        if self._truncate:
            parts = _truncated(self._first_start, _starts_of(setup, second), self._room)
        else:
            parts = self._first, _encode(setup, second)
        tokens, second_segment = setup.tokenizer.encode_pair(*parts)
        setup.check_fits(len(tokens), TOO_LONG)
        return setup.prompt_tokens(tokens), second_segment


class PromptedPairs:
    """A query with each of several documents, in a prompt. Only the template spells controls."""

    def __init__(
        self, setup: Setup, prompt: PairPrompt, query: str, instruction: str, *, truncate: bool
    ):
        self._setup, self._truncate = setup, truncate
        self._parts = _SLOT.split(prompt.template)
        self._texts = {"instruction": instruction, "query": query}
        for text in self._texts.values():
            setup.refuse_far_too_long(_checked(text))
        ending = self._parts[-1]
        self._ending = setup.tokenizer.encode(ending, add_special=False, parse_special=True)
        setup.check_fits(len(self._encoded("")), "Shorten the query.")

    def tokens(self, document: str) -> tuple[list[int], None]:
        setup, context = self._setup, self._setup.info.context
        if self._truncate:
            document = _long_enough_start(setup, _checked(document))
        else:
            setup.refuse_far_too_long(_checked(document))
        tokens = self._encoded(document)
        if self._truncate and len(tokens) > context:
            tokens = tokens[: context - len(self._ending)] + self._ending
        setup.check_fits(len(tokens), TOO_LONG)
        return setup.prompt_tokens(tokens), None

    def _encoded(self, document: str) -> list[int]:
        texts = self._texts | {"document": document}
        whole, own = "", []
        for index, part in enumerate(self._parts):
            if index % 2 == 0:
                own.append((len(whole), len(whole) + len(part)))
            whole += texts[part] if index % 2 else part
        return self._setup.tokenizer.encode_marked(
            whole, lambda start, end: any(low <= start and end <= high for low, high in own)
        )


def _long_enough_start(setup: Setup, text: str) -> str:
    """A start that fills the context with tokens that the rest of the text cannot change."""
    tokenizer = setup.tokenizer
    end = count = setup.info.context + tokenizer.tokens_in_doubt
    while end < len(text) and len(tokenizer.encode_start(text[:end], count)) < count:
        end *= 4
    return text[:end]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput("A query and its documents are strings.")
    return text


def _encode(setup: Setup, text: str) -> list[int]:
    setup.refuse_far_too_long(_checked(text))
    return setup.tokenizer.encode(text, add_special=False)


def _starts_of(setup: Setup, text: str) -> _Starts:
    encode = functools.partial(setup.tokenizer.encode_start, _checked(text), add_special=False)
    return functools.cache(encode)


def _truncated(query: _Starts, document: _Starts, room: int) -> tuple[list[int], list[int]]:
    """As transformers does it: the longer text loses tokens until the two are level."""
    count = room
    # An odd token goes to the longer text, so then the shorter one has to be read to its end.
    while room % 2 and len(query(count)) == len(document(count)) == count:
        count *= 4
    first, second = query(count), document(count)
    share = room // 2 if len(first) <= len(second) else room - room // 2
    first = first[: max(share, room - len(second))]
    return first, second[: room - len(first)]
