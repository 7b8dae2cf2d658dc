"""What a chat template can lay out, found by giving it small conversations."""

import functools
import re
from collections.abc import Sequence
from typing import Any, Literal

from inferloom.chat._messages import Conversation
from inferloom.chat._template import ChatTemplate
from inferloom.errors import InvalidInput
from inferloom.replies import GAP, ReplyFormat, layout_parts

Message = dict[str, Any]
ThoughtField = Literal["reasoning_content", "thinking", "parts"]

_ID = "a1b2c3d4e"
_PARAMETERS = {"type": "object", "properties": {"count": {"type": "integer", "description": "N."}}}
_FUNCTION = {"name": "probe_tool", "description": "Probes.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def _said(role: str, number: int = 1) -> Message:
    return {"role": role, "content": f"probe-{role}-{number}"}


def _calling(*ids: str) -> Message:
    calls = [
        {
            "id": each,
            "type": "function",
            "function": {"name": _FUNCTION["name"], "arguments": {"count": 4711 + index}},
        }
        for index, each in enumerate(ids)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(call_id: str = _ID) -> Message:
    return _said("tool") | {"tool_call_id": call_id}


def with_thought(message: Message, thought: str, field: ThoughtField) -> Message:
    if field != "parts":
        return message | {field: thought}
    parts = [
        {"type": "thinking", "thinking": thought},
        {"type": "text", "text": message["content"]},
    ]
    return message | {"content": parts}


class Abilities:
    """Each is found when a conversation first needs it."""

    def __init__(self, template: ChatTemplate):
        self._template = template
        self._shows_system: dict[str, bool] = {}

    @functools.cached_property
    def no_tools(self) -> list[Any] | None:
        """What stands for no tools. Hermes's templates loop over them without looking."""
        if "tools" not in self._template.source or self._attempt([_said("user")], None):
            return None
        return [] if self._attempt([_said("user")], []) else None

    def _rendered(self, *messages: Message, tools: Any = None) -> str:
        return self._attempt(messages, tools or self.no_tools)

    def _attempt(self, messages: Sequence[Message], tools: Any) -> str:
        """Empty if the template fails."""
        conversation = Conversation([_said("user")])
        conversation[:] = messages  # unchecked, since content may have to be null or in parts
        has_ended = messages[-1]["role"] == "assistant"
        try:
            return self._template.render(
                conversation, tools=tools, add_generation_prompt=not has_ended
            )
        except InvalidInput:
            return ""

    def _shows(self, *messages: Message, tools: Any = None) -> bool:
        text = self._rendered(*messages, tools=tools)
        return bool(text) and all(message["content"] in text for message in messages)

    def shows_system(self, last_role: str) -> bool:
        """Mistral Nemo's template puts it into the last message, and only if that is the user's."""
        if last_role not in self._shows_system:
            endings = {"assistant": [_said("assistant")], "tool": [_calling(_ID), _result()]}
            system = _said("system")
            text = self._rendered(system, _said("user"), *endings.get(last_role, ()))
            self._shows_system[last_role] = system["content"] in text
        return self._shows_system[last_role]

    @functools.cached_property
    def shows_later_system(self) -> bool:
        turn = [_said("user"), _said("assistant")]
        return self._shows(_said("system"), *turn, _said("system", 2), _said("user", 2))

    @functools.cached_property
    def shows_developer(self) -> bool:
        """Many templates print any role, of which their models know only the usual ones."""
        is_known = "developer" in self._template.source
        return is_known and self._shows(_said("system"), _said("developer"), _said("user"))

    @functools.cached_property
    def takes_repeated_roles(self) -> bool:
        return bool(self._rendered(_said("user"), _said("user", 2)))

    @functools.cached_property
    def takes_user_after_result(self) -> bool:
        return bool(self._rendered(_said("user"), _calling(_ID), _result(), _said("user", 2)))

    @functools.cached_property
    def takes_empty_answer(self) -> bool:
        return bool(
            self._rendered(_said("user"), _said("assistant") | {"content": ""}, _said("user"))
        )

    @functools.cached_property
    def shows_tools(self) -> bool:
        is_known = "tools" in self._template.source
        return is_known and "probe_tool" in self._rendered(_said("user"), tools=_TOOLS)

    @functools.cached_property
    def takes_bare_tools(self) -> bool:
        """Those without a description or parameters."""
        bare = [{"type": "function", "function": {"name": "probe_tool"}}]
        return bool(self._rendered(_said("user"), tools=bare))

    @functools.cached_property
    def content_beside_calls(self) -> str | None:
        """What stands for no content. DeepSeek's templates add an empty turn unless it is null."""
        empty, null = (
            self._rendered(_said("user"), _calling(_ID) | {"content": each}) for each in ("", None)
        )
        is_better = "4711" not in empty or len(null) < len(empty)
        return None if "4711" in null and is_better else ""

    @functools.cached_property
    def _written_call(self) -> str:
        if "tool_calls" not in self._template.source:
            return ""
        call = _calling(_ID) | {"content": self.content_beside_calls}
        return self._rendered(_said("user"), call, tools=_TOOLS).partition("probe-user-1")[2]

    @property
    def writes_calls(self) -> bool:
        return "4711" in self._written_call

    @functools.cached_property
    def writes_several_calls(self) -> bool:
        calls = _calling(_ID, _ID[::-1]) | {"content": self.content_beside_calls}
        return "4712" in self._rendered(_said("user"), calls, tools=_TOOLS)

    @functools.cached_property
    def shows_results(self) -> bool:
        return self._shows(_said("user"), _calling(_ID), _result(), tools=_TOOLS)

    @functools.cached_property
    def takes_any_id(self) -> bool:
        foreign = "call_0123456789abcdef"
        return bool(self._rendered(_said("user"), _calling(foreign), _result(foreign)))

    @functools.cached_property
    def thought_field(self) -> ThoughtField:
        fields: tuple[ThoughtField, ...] = ("reasoning_content", "thinking", "parts")
        for field in fields:
            text = self._rendered(
                _said("user"), with_thought(_calling(_ID), "probe-thought", field)
            )
            if "probe-thought" in text and not re.search("""["']thinking["']: """, text):
                return field
        return fields[0]

    @functools.cached_property
    def takes_thought_beside_content(self) -> bool:
        call = with_thought(_calling(_ID) | _said("assistant"), "probe-thought", self.thought_field)
        return bool(self._rendered(_said("user"), call))

    def recognized(self, tiers: Sequence[Sequence[ReplyFormat]]) -> ReplyFormat | None:
        """Of the first tier with any, the format that explains most of how a call is written."""
        for formats in tiers:
            scores = [self._evidence(each) for each in formats]
            if any(scores):
                return formats[scores.index(max(scores))]
        return None

    def _evidence(self, form: ReplyFormat) -> int:
        if not self.writes_calls:
            return len(form.sign) if form.sign and form.sign in self._template.source else 0
        one_object = r"""\{\s*["']?count["']?:\s*4711\s*\}"""
        slots = {
            GAP: r"\s*",
            "$NAME": "probe_tool",
            "$ID": r"\w+",
            "$KEY": "count",
            "$VALUE": "4711",
        }

        def pattern(layout: str) -> str:
            return "".join(slots.get(part) or re.escape(part) for part in layout_parts(layout))

        slots["$ARGUMENTS"] = one_object if form.argument is None else pattern(form.argument)
        layouts = (each + call + form.closing for each in form.openings for call in form.calls)
        found = (re.search(pattern(layout), self._written_call) for layout in layouts)
        return max((len(each[0].strip()) for each in found if each), default=0)
