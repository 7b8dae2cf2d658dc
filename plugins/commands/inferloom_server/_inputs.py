"""From the texts and token ids of a request to the ids that a model takes."""

from collections.abc import Sequence

from inferloom import Tokenizer
from inferloom.errors import ContextOverflow
from inferloom.tokenizer import refuse_far_too_long
from inferloom_server._bodies import MAX_INPUTS, Mixed, Texts
from inferloom_server._errors import Refusal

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
            if len(ids) > context:
                raise ContextOverflow(
                    f"The first parts of an input alone have {len(ids)} tokens, which exceed the "
                    f"context of {context}. Shorten it."
                )
            refuse_far_too_long(tokenizer, part, context, parse_special=parse_special)
        ids += tokenizer.encode(part, add_special=False, parse_special=parse_special)
    return _with_special(tokenizer, parts, ids) if add_special else ids


def encode_start(
    tokenizer: Tokenizer, given: Mixed, context: int, parse_special: bool
) -> list[int]:
    """At least the ids that fit the context, for a model that cuts off the others."""
    ids: list[int] = []
    for part in given:
        if isinstance(part, int):
            ids.append(part)  # also past the context, so that the model checks its range
        else:
            room = max(0, context - len(ids))
            ids += tokenizer.encode_start(
                part, room, add_special=False, parse_special=parse_special
            )
    return _with_special(tokenizer, given, ids)


def _with_special(tokenizer: Tokenizer, parts: Sequence[str | int], ids: list[int]) -> list[int]:
    if not (parts and isinstance(parts[0], str)):
        return ids
    prefix = list(tokenizer.prefix_tokens)
    return [*([] if ids[: len(prefix)] == prefix else prefix), *ids, *tokenizer.suffix_tokens]
