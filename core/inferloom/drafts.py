"""What a plugin registers to guess an answer's next tokens, which one step then checks together."""

import abc
from collections.abc import Callable, Mapping, Sequence

import attrs

from inferloom.tokenizer import Tokenizer

__all__ = ["Drafter", "DrafterContext", "DrafterKind", "Text"]


@attrs.frozen(kw_only=True, eq=False)
class Text:
    """One answer in the making. It is hashed by identity, so a drafter can keep notes under it."""

    tokens: list[int]
    """The decoder's prompt and the answer so far. It grows; a drafter only reads it."""

    prompt_length: int

    encoder_input: Sequence[int] = ()

    reuse_prefix: bool = True
    """Whether the request lets other requests share what is computed from its tokens."""


class Drafter(abc.ABC):
    """Serves all the answers of one loaded model, on its engine's thread.

    A guess is kept only if the model and the samplers choose that very token, so no drafter can
    change an answer.
    """

    @abc.abstractmethod
    def guess(self, limits: Mapping[Text, int]) -> Mapping[Text, Sequence[int]]:
        """At most so many next tokens for each text. One that is left out gets no guesses."""

    def forget(self, text: Text) -> None:  # noqa: B027
        """The text's request is over."""

    def close(self) -> None:  # noqa: B027
        """The model is being closed."""


@attrs.frozen(kw_only=True)
class DrafterContext:
    """What a drafter may know of the model that it guesses for."""

    tokenizer: Tokenizer | None

    vocabulary_size: int
    """The number of logits. Every guess has to be below it."""


@attrs.frozen(kw_only=True)
class DrafterKind:
    name: str
    """What `load` takes as `draft=`."""

    create: Callable[[DrafterContext], Drafter]
