"""From the texts and token ids of a request to the ids that a model takes."""

from inferloom import Tokenizer
from inferloom.errors import ContextOverflow
from inferloom_server._bodies import MAX_INPUTS, Mixed, Texts
from inferloom_server._errors import Refusal

# What comes after a cut can change the word or marker that the cut goes through, and no more.
_TOKENS_IN_DOUBT = 1024
_CHARACTERS_AHEAD = 256

# More than in usual text, so that an input that fits is seldom tokenized twice.
_CHARACTERS_PER_TOKEN = 6

Input = str | Mixed


def inputs_of(given: Texts) -> list[Input]:
    """A list with a token id in it is one input; any other list is a list of inputs."""
    if isinstance(given, str) or any(isinstance(part, int) for part in given):
        return [given]  # type: ignore[list-item]
    if not 1 <= len(given) <= MAX_INPUTS:
        raise Refusal(400, f"A request takes 1 to {MAX_INPUTS} inputs, not {len(given)}.")
    return list(given)  # type: ignore[arg-type]


def encode(
    tokenizer: Tokenizer,
    given: Input,
    *,
    add_special: bool = True,
    parse_special: bool,
    context: int | None = None,
) -> list[int]:
    """Special tokens are added only to an input that opens with text, and BOS only once.

    An input that is far longer than a given `context` is refused before all of it is tokenized.
    """
    parts = [given] if isinstance(given, str) else given
    ids: list[int] = []
    for part in parts:
        if isinstance(part, int):
            ids.append(part)
            continue
        if context is not None:
            _check_start(len(ids), context)
            refuse_if_far_too_long(tokenizer, part, context, parse_special=parse_special)
        ids += tokenizer.encode(part, add_special=False, parse_special=parse_special)
    if not (add_special and parts and isinstance(parts[0], str)):
        return ids
    prefix = list(tokenizer.prefix_tokens)
    return [*([] if ids[: len(prefix)] == prefix else prefix), *ids, *tokenizer.suffix_tokens]


def refuse_if_far_too_long(
    tokenizer: Tokenizer, text: str, context: int, *, parse_special: bool
) -> None:
    """Tokenize ever longer starts of a long text, as all of it could take many seconds.

    Its length alone proves nothing: a tokenizer may drop characters, or give one token for many.
    """
    size = _CHARACTERS_PER_TOKEN * (context + _TOKENS_IN_DOUBT)
    while 2 * size <= len(text):
        # A marker may take in all the whitespace before it, so look past that.
        start = text[:size] + text[size:].lstrip()[:_CHARACTERS_AHEAD]
        _check_start(len(tokenizer.encode(start, parse_special=parse_special)), context)
        size *= 2


def _check_start(token_count: int, context: int) -> None:
    if token_count > context + _TOKENS_IN_DOUBT:
        raise ContextOverflow(
            f"The start of an input alone has {token_count} tokens, which exceed the context of "
            f"{context}. Shorten it."
        )
