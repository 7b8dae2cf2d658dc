"""Turning a conversation into a prompt with the model's chat template."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from inferloom.chat import _own_text as own_text
from inferloom.chat._limits import OverLimit, budget, fresh_budget
from inferloom.chat._messages import Conversation, Messages, Tools, plain_copy, plain_objects
from inferloom.errors import ContextOverflow, InvalidInput
from inferloom.tokenizer import Tokenizer, check_text, refuse_far_too_long

MAX_TEMPLATE_CHARACTERS = 1 << 17
_OUTPUTS_BEFORE_A_CHECK = 1024

CHATML_END = "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """Safe to use from several threads. Only the template's own text can spell a control token."""

    def __init__(self, source: str, tokenizer: Tokenizer):
        from inferloom.chat._sandbox import compile_template

        if isinstance(source, str) and len(source) > MAX_TEMPLATE_CHARACTERS:
            raise InvalidInput(
                f"The chat template has {len(source):,} characters; "
                f"the limit is {MAX_TEMPLATE_CHARACTERS:,}."
            )
        # A template's name or path is valid Jinja too, and would take the place of every prompt.
        if not isinstance(source, str) or not ("{{" in source or "{%" in source):
            raise InvalidInput(
                f"A chat template is Jinja source, not {source!r:.40}. "
                "Give the template's text, not its name or its path."
            )
        self.source = source
        self._tokenizer = tokenizer
        self._named_tokens = {
            name: own_text.own(text) if isinstance(text, str) else list(map(own_text.own, text))
            for name, text in tokenizer.named_tokens.items()
        }
        with _explained("cannot be compiled"):
            self._template = compile_template(source)

    def render(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt as text, to be looked at: only `encode` can tell markers from messages."""
        return check_text(self._render(messages, tools, add_generation_prompt, variables))

    def encode(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt's ids, with the tokenizer's BOS in front unless the template put it there.

        A prompt of far more than `limit` tokens is refused before it is all rendered or tokenized.
        """
        text = self._render(messages, tools, add_generation_prompt, variables, limit)
        return self._tokens(text, limit)

    def _tokens(self, text: str, limit: int | None) -> list[int]:
        if limit is not None:
            refuse_far_too_long(self._tokenizer, text, limit, parse_special=True)
        ids = self._tokenizer.encode_marked(text, functools.partial(own_text.is_own, text))
        prefix = list(self._tokenizer.prefix_tokens)
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _render(
        self,
        messages: Messages,
        tools: Tools | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any] | None,
        limit: int | None = None,
    ) -> str:
        conversation, own = Conversation(messages), functools.cache(own_text.own)
        for message in conversation:
            # A role is one of a few known words, and templates build markers out of it.
            message["role"] = own(message["role"])
        given = {
            "messages": list(conversation),
            "tools": None if tools is None else plain_objects(tools, "tools"),
            "add_generation_prompt": bool(add_generation_prompt),
        }
        extra = plain_copy({} if variables is None else variables, "variables")
        if not isinstance(extra, dict):
            raise InvalidInput("A template's variables must be a mapping of names to values.")
        if taken := sorted(given.keys() & extra.keys()):
            raise InvalidInput(f"{taken[0]!r} is an argument of its own, not a template variable.")
        with _explained("failed on these messages"), fresh_budget():
            names = {"documents": None} | self._named_tokens | extra | given
            outputs = self._template.generate(names)
            watched = outputs if limit is None else self._while_it_may_fit(outputs, limit)
            return self._template.environment.concat(watched)

    def _while_it_may_fit(self, outputs: Iterator[str], limit: int) -> Iterator[str]:
        """Each message takes 0.1 ms to render, so a chat of very many is refused on the way."""
        written, next_check = [], _OUTPUTS_BEFORE_A_CHECK
        for output in outputs:
            yield output
            written.append(output)
            if len(written) == next_check:
                next_check += next_check // 2
                with budget().paused():
                    start = "".join(written).rstrip()  # a later marker may take in whitespace
                    refuse_far_too_long(self._tokenizer, start, limit, parse_special=True)


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    from inferloom.chat._sandbox import Refusal

    way_out = "Another can be given with chat_template=."
    try:
        yield
    except ContextOverflow:
        raise
    except Refusal as error:
        raise InvalidInput(f"The chat template refuses these messages: {error!s:.500}") from None
    except OverLimit as error:
        raise InvalidInput(
            f"The chat template {error}, which is past its limits. "
            f"Either the messages are too long or the template is at fault. {way_out}"
        ) from None
    except Exception as error:  # a template is a program, and can fail in any way
        line = f" at line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[attr-defined]
        raise InvalidInput(
            f"The chat template {failure}{line} ({type(error).__name__}: {error!s:.300}). {way_out}"
        ) from error
