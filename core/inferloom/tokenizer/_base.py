"""The base class of tokenizers, and the record that registers one."""

import abc
import functools
import operator
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, SupportsIndex

import attrs

from inferloom._checkpoint.checkpoint import Vocabulary
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedModel
from inferloom.tokenizer._length import first_tokens, long_starts
from inferloom.tokenizer._markers import Marker, Markers, SpanTest
from inferloom.tokenizer._splitting import split_text

_SPACES_AND_WORD = re.compile(r"\s*\S+|\s+")


class Word(NamedTuple):
    """The tokens of a text's `[start:end]`."""

    start: int
    end: int
    tokens: list[int]


class LanguageTokens(NamedTuple):
    """How a translator is told its languages."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    """In place of `prefix_tokens` and `suffix_tokens`."""

    first: int | None = None
    """The first token of the answer."""

    start: int | None = None
    """In place of the decoder's start token."""


class Tokenizer(abc.ABC):
    """Safe to use from several threads. `len(tokenizer)` is the number of tokens.

    A subclass writes `__len__`, `encode_continuation` and `token_bytes`, and sets those attributes
    that apply to it. Everything else follows from them.
    """

    bos_token: int | None = None
    eos_token: int | None = None

    prefix_tokens: tuple[int, ...] = ()
    suffix_tokens: tuple[int, ...] = ()
    """What `add_special` puts before and after a text."""

    end_tokens: frozenset[int] = frozenset()
    """Those that end generation."""

    control_tokens: frozenset[int] = frozenset()
    """Those that stand for no text: markers, padding, unknown and unused ones."""

    adds_leading_space: bool = False
    """Whether `encode` puts a space before a text, which `decode` takes off again."""

    chat_template: str | None = None
    chat_template_for_tools: str | None = None

    infill_tokens: Mapping[str, int] = types.MappingProxyType({})
    """Those that it has of "prefix", "suffix", "middle", "repository" and "file"."""

    tokens_in_doubt: int = 1024
    """How many of a text's last tokens may change when more text follows."""

    cuts_to_compare: int = 16
    """The longest token in characters, if a word's end can change its start, as in Unigram; or 0.

    `encode_start` trusts a part of a word only if so many cuts in a row give the same first ids.
    """

    _origin: "tuple[TokenizerKind, Vocabulary] | None" = None

    def __deepcopy__(self, memo: object) -> Self:
        """It never changes, so a sampler that holds it can be forked without copying it."""
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle how to rebuild it: its tables may hold native objects and per-process hashes."""
        if self._origin is None:
            return super().__reduce_ex__(protocol)
        return load_picklable, self._origin

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that continues other text: no special token or leading space is added."""

    @abc.abstractmethod
    def token_bytes(self, token: int, *, show_special: bool = False) -> bytes:
        """The bytes that a token adds to a text. Empty for a control token unless it is shown."""

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        ids = self.encode_marked(text, (lambda start, end: True) if parse_special else None)
        return [*self.prefix_tokens, *ids, *self.suffix_tokens] if add_special else ids

    def encode_start(
        self, text: str, count: int, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """`encode(text)[:count]`, which tokenizes little more of a long text than that takes."""
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise InvalidInput(f"count must be a whole number of at least 0, not {count!r:.40}.")
        encode = functools.partial(
            self.encode, add_special=add_special, parse_special=parse_special
        )
        text = check_text(text)
        margins = {"in_doubt": self.tokens_in_doubt, "cuts": self.cuts_to_compare}
        return first_tokens(text, encode, operator.index(count), **margins) if count else []

    def encode_marked(self, text: str, is_control: SpanTest | None) -> list[int]:
        """Encode a text, matching control tokens only in the spans that `is_control` allows."""
        ids: list[int] = []
        for index, part in enumerate(self.markers.cut(check_text(text), is_control)):
            ids += [part] if isinstance(part, int) else self.encode_run(part, first=index == 0)
        return ids

    def encode_run(self, text: str, *, first: bool) -> list[int]:
        """Encode the ordinary text that opens a prompt (`first`) or follows a marker."""
        return self.encode_continuation(" " + text if self.adds_leading_space else text)

    def encode_pair(self, first: Sequence[int], second: Sequence[int]) -> tuple[list[int], int]:
        """Join two encoded texts as a reranker takes them; also say where segment 1 starts.

        The texts come without special tokens. If the model has no segment 1, it starts at the end.
        """
        opening = [*self.prefix_tokens, *first, *self.suffix_tokens]
        return [*opening, *second, *self.suffix_tokens], len(opening)

    def encode_target(self, text: str) -> list[int]:
        """Encode text as an encoder-decoder would write it, without special tokens."""
        return self.encode(text, add_special=False)

    def language_tokens(self, source: str | None, target: str | None) -> LanguageTokens:
        """For translating between two of the tokenizer's language codes. None is its default."""
        if (code := source or target) is not None:
            raise InvalidInput(
                f"This model has no language codes, so it cannot be told {code!r:.40}. "
                "It either has one direction, or takes its task in the text."
            )
        return LanguageTokens(self.prefix_tokens, self.suffix_tokens)

    def words(self, text: str) -> Iterator[Word]:
        """Encode a text word by word, without special tokens."""
        for found in _SPACES_AND_WORD.finditer(check_text(text)):
            if found.start() == 0:
                yield Word(*found.span(), self.encode(found[0], add_special=False))
            else:
                yield Word(*found.span(), self.encode_continuation(found[0]))

    def decode(self, ids: Iterable[int], *, show_special: bool = False) -> str:
        tokens = list(ids)
        if not set(map(type, tokens)) <= {int}:
            tokens = list(map(self.check_token, tokens))
        pieces = {
            token: self.token_bytes(self.check_token(token), show_special=show_special)
            for token in dict.fromkeys(tokens)
        }
        text = b"".join(map(pieces.__getitem__, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text

    def split(self, text: str, *, max_tokens: int, overlap: int = 0) -> list[str]:
        """Cut a text into chunks that each encode to `max_tokens` or fewer, specials included."""
        return split_text(check_text(text), self.encode, max_tokens, overlap)

    def gguf_metadata(self) -> Mapping[str, Any]:
        """The `tokenizer.*` keys from which this tokenizer can be built again."""
        raise UnsupportedModel(f"GGUF has no way to store a {type(self).__name__}.")

    @functools.cached_property
    def markers(self) -> Markers:
        """The tokens that are matched in a text before the rest of it is encoded."""
        return Markers(
            Marker(text=self.decode([token], show_special=True), token=token)
            for token in sorted(self.control_tokens)
        )

    @property
    def named_tokens(self) -> Mapping[str, Any]:
        """The texts that a chat template knows as `bos_token`, `eos_token` and so on."""
        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        return {
            name: self.decode([token], show_special=True)
            for name, token in tokens.items()
            if token is not None
        }

    def check_token(self, token: int) -> int:
        """Return a token id as a plain int, or raise if this vocabulary has no such token."""
        try:
            index = operator.index(token)
        except TypeError:
            raise InvalidInput(f"A token id is a whole number, not {token!r:.40}.") from None
        if not 0 <= index < len(self):
            raise InvalidInput(
                f"The token id {index} is out of range: this vocabulary has ids 0 to "
                f"{len(self) - 1}."
            )
        return index


def refuse_far_too_long(
    tokenizer: Tokenizer, text: str, context: int, *, parse_special: bool = False
) -> None:
    """Raise if a start of the text exceeds the context, whatever follows it."""

    def encode(start: str) -> list[int]:
        return tokenizer.encode(start, parse_special=parse_special)

    for _, ids in long_starts(text, encode, context + tokenizer.tokens_in_doubt + 1):
        raise ContextOverflow(
            f"The start of an input alone has {len(ids)} tokens, which exceed the context of "
            f"{context}. Shorten it."
        )


def check_text(text: str) -> str:
    """Return `text` as a plain str, or raise if it is not a string of whole characters."""
    if not isinstance(text, str):
        raise InvalidInput(f"Text to tokenize must be a str, not {type(text).__name__}.")
    try:
        return text.encode().decode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, at index "
            f"{error.start}, which is not a character. Check how the text was decoded or cut."
        ) from None


@attrs.frozen(kw_only=True)
class TokenizerKind:
    name: str

    load: Callable[[Vocabulary], Tokenizer | None]
    """Returns None for a vocabulary of another kind."""


def load_picklable(kind: TokenizerKind, vocabulary: Vocabulary) -> Tokenizer | None:
    """`kind.load`, with a result that remembers how to be built again."""
    if (tokenizer := kind.load(vocabulary)) is not None:
        tokenizer._origin = kind, vocabulary
    return tokenizer
