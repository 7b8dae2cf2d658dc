"""From a conversation as clients send it to the prompt, and to what is expected of the reply."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from inferloom.chat import _history as history
from inferloom.chat import _own_text as own_text
from inferloom.chat._abilities import Abilities, Message
from inferloom.chat._messages import Conversation
from inferloom.chat._roles import with_known_roles
from inferloom.chat._template import ChatTemplate
from inferloom.chat._tools import Offered
from inferloom.errors import InvalidInput
from inferloom.replies import ReplyFormat
from inferloom.replies._reply import Start
from inferloom.tokenizer import Tokenizer

TAUGHT = ReplyFormat(
    name="taught",
    calls=('<tool_call>\n{"name": "$NAME", "arguments": $ARGUMENTS}\n</tool_call>',),
)
"""For a model whose own way of calling is unknown. The prompt describes it."""

# Put after the text that is to be continued, to find the place again in the template's output.
_END_OF_PROMPT = "inferloom0continues0here"


class Rendered(NamedTuple):
    text: str
    start: Start


class Prompter:
    """One template, with what is known of it. Safe to use from several threads."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        formats: Sequence[Sequence[ReplyFormat]],
        notice: Callable[[str], None],
    ):
        """`formats` come in tiers, those of the highest precedence first."""
        self.template = template
        self.can = Abilities(template)
        self._tokenizer, self._formats = tokenizer, formats
        self._notice = notice
        self._markers: dict[tuple[str, ...], dict[str, int]] = {}

    @functools.cached_property
    def format(self) -> ReplyFormat:
        return self.can.recognized(self._formats) or TAUGHT

    @functools.cached_property
    def knows_thoughts(self) -> bool:
        opener, closer = self.format.thought
        in_source = any(each.strip() in self.template.source for each in (opener, closer))
        return in_source or len(self.tokens_of(closer)) == 1

    def markers_in(self, layouts: tuple[str, ...]) -> dict[str, int]:
        """The control tokens that these texts spell, other than those that end generation."""
        if layouts not in self._markers:
            tokenizer = self._tokenizer
            found = {token for layout in layouts for token in self.tokens_of(layout)}
            tokens = sorted((found & tokenizer.control_tokens) - tokenizer.end_tokens)
            spelled = {tokenizer.decode([each], show_special=True): each for each in tokens}
            self._markers[layouts] = {
                text: token
                for text, token in spelled.items()
                if any(text in each for each in layouts)
            }
        return self._markers[layouts]

    def tokens_of(self, text: str) -> list[int]:
        """For a format's own text in the middle of a reply."""
        encode = self._tokenizer.encode_continuation
        parts = self._tokenizer.markers.cut(text, lambda start, end: True)
        return [
            token for part in parts for token in ([part] if isinstance(part, int) else encode(part))
        ]

    def render(
        self,
        conversation: Conversation,
        offered: list[Offered],
        form: ReplyFormat,
        *,
        teaches: bool,
        variables: Mapping[str, Any] | None,
        continues: bool,
        add_generation_prompt: bool,
        limit: int | None,
    ) -> Rendered:
        """With `teaches`, the messages spell out tools and calls, in place of the template."""
        start = self._mark_end(conversation[-1], form) if continues else None
        messages = self._with_tools_placed(list(conversation), offered, form, teaches)
        messages = with_known_roles(messages, self.can)
        conversation[:] = history.with_thoughts_placed(messages, self.can)
        render = functools.partial(
            self.template._render,
            conversation,
            add_generation_prompt=add_generation_prompt and not continues,
            variables=variables,
            limit=limit,
        )
        shows_tools = offered and not teaches and self.can.shows_tools
        try:
            text = render(self._definitions(offered) if shows_tools else self.can.no_tools)
        except InvalidInput as error:
            # Some templates walk through a schema, and trip over one without a type or a property.
            if not shows_tools or error.__cause__ is None:
                raise
            history.teach_tools(conversation, [each.tool for each in offered], form, own=True)
            text = render(self.can.no_tools)
            self._notice(
                "The chat template fails on the schema of a tool, so the tools are described "
                "before the first user message instead."
            )
        if start is None:
            return Rendered(text, "thought" if _opens_thought(text, form) else "start")
        if (end := text.rfind(_END_OF_PROMPT)) < 0:
            raise InvalidInput(
                "The last message cannot be continued, because the chat template leaves it out."
            )
        return Rendered(text[:end], start)

    def encode(self, rendered: Rendered, limit: int | None) -> list[int]:
        return self.template._tokens(rendered.text, limit)

    def _mark_end(self, last: Message, form: ReplyFormat) -> Start:
        if last["role"] != "assistant" or "tool_calls" in last:
            raise InvalidInput(
                "continue_final_message needs a last message from the assistant, without calls."
            )
        if not last["content"] and (thought := history.thought_of(last)):
            last[history.THOUGHT_KEYS[0]] = thought + _END_OF_PROMPT
            return "thought"
        opener, closer = form.thought
        is_thinking = last["content"].lstrip().startswith(opener) and closer not in last["content"]
        last["content"] += _END_OF_PROMPT
        return "thought" if is_thinking else "content"

    def _with_tools_placed(
        self, messages: list[Message], offered: list[Offered], form: ReplyFormat, teaches: bool
    ) -> list[Message]:
        can, is_own = self.can, form is not TAUGHT
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            history.complete_calls(messages)
            if can.writes_calls and not teaches:
                messages = history.for_template_with_calls(messages, can)
            else:
                history.write_calls_as_text(messages, form, own=is_own)
            if teaches or not can.shows_results:
                messages = history.with_results_as_text(messages)
        if offered and (teaches or not can.shows_tools):
            history.teach_tools(messages, [each.tool for each in offered], form, own=is_own)
        return messages

    def _definitions(self, offered: list[Offered]) -> list[dict[str, Any]]:
        def in_full(each: Offered) -> dict[str, Any]:
            tool, function = each.tool, each.definition["function"]
            needed = {"description": tool.description, "parameters": tool.parameters}
            return each.definition | {"function": function | needed}

        whole = list(map(in_full, offered))
        given = [each.definition for each in offered]
        return given if given == whole or self.can.takes_bare_tools else whole


def _opens_thought(text: str, form: ReplyFormat) -> bool:
    """Whether the template, and not a message, ends the prompt with the opening of a thought."""
    opener = form.thought[0].strip()
    tail = max(0, len(text) - len(opener) - 16)
    found = re.compile(rf"({re.escape(opener)})\s*\Z").search(text, tail)
    return found is not None and own_text.is_own(text, *found.span(1))
