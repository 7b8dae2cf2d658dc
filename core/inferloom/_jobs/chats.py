"""What a chat's options and tools mean for its prompt, and for the reading of its reply."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom._jobs.setup import Setup
from inferloom._options.claimable import own_values
from inferloom._plugins.guard import guarded
from inferloom.chat._messages import Conversation
from inferloom.chat._prompter import TAUGHT, Prompter, Rendered
from inferloom.chat._template import CHATML, CHATML_END
from inferloom.chat._tools import Offered, chosen
from inferloom.errors import InvalidInput
from inferloom.replies import Reply, ReplyFormat
from inferloom.replies._reply import Start

# Template variables that switch thinking on. Granite's and DeepSeek's templates read the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROMPT_OPTIONS = (
    "reasoning_effort",
    "continue_final_message",
    "add_generation_prompt",
    "tool_choice",
)


@attrs.frozen(kw_only=True, slots=False)
class Chat:
    """Everything about a chat but its messages. `start` is known once those are rendered."""

    setup: Setup
    options: Mapping[str, Any]
    offered: list[Offered]
    start: Start = "start"

    @functools.cached_property
    def _own(self) -> dict[str, Any]:
        return own_values(self.options, self.setup.options)

    @functools.cached_property
    def _shown(self) -> list[Offered]:
        return chosen(self.offered, self._own["tool_choice"])

    @functools.cached_property
    def prompter(self) -> Prompter:
        return self.setup.prompter(has_tools=bool(self._shown))

    @functools.cached_property
    def _is_held(self) -> bool:
        return any(
            kind.holds_answer
            and guarded("sampler", name, kind.holds_answer, self.options, self.prompter.format)
            for name, kind in self.setup.samplers.items()
        )

    @functools.cached_property
    def _format(self) -> ReplyFormat:
        own = self.prompter.format
        # A call that is bare JSON could not be told from an answer under a schema.
        return TAUGHT if self._shown and own.only_at_start and self._is_held else own

    @property
    def _teaches(self) -> bool:
        """Whether the messages describe the tools and the `TAUGHT` format, not the template.

        A template whose format is unknown still lays out the tools, unless `tool_choice` is set.
        """
        if self._format is not TAUGHT or self.prompter.format is not TAUGHT:
            return self._format is TAUGHT
        return self._own["tool_choice"] is not None or not self.prompter.can.shows_tools

    @property
    def prompt_settings(self) -> object:
        """Whatever shapes the prompt, besides the template's variables."""
        return [self._own[name] for name in _PROMPT_OPTIONS], self._format

    def render(self, conversation: Conversation, limit: int | None) -> Rendered:
        concerns_tools = self._shown or any(
            each["role"] == "tool" or "tool_calls" in each for each in conversation
        )
        teaches = bool(concerns_tools) and self._teaches
        if self._shown and self._format is TAUGHT and not teaches:
            self.setup.notice(
                "No reply format is known for the chat template's tools, so calls may stay in the "
                "text. With tool_choice='auto', the model is taught a format that is read."
            )
        return self.prompter.render(
            conversation,
            self._shown,
            self._format,
            teaches=teaches,
            variables=self._variables,
            continues=self._own["continue_final_message"],
            add_generation_prompt=self._own["add_generation_prompt"],
            limit=limit,
        )

    @functools.cached_property
    def _variables(self) -> dict[str, Any]:
        given, effort = self.options["template_variables"] or {}, self._own["reasoning_effort"]
        if effort in (None, "default"):
            return dict(given)
        thinks = effort != "none"
        if thinks and not self.prompter.knows_thoughts:
            self.setup.notice("reasoning_effort changes nothing, since this model does not think.")
        level = {"reasoning_effort": effort} if thinks else {}
        return {**given, **dict.fromkeys(_THINKING_SWITCHES, thinks), **level}

    @property
    def thought_tokens(self) -> int | None:
        """Some models think whatever their prompt says, so no effort also means no tokens."""
        return 0 if self._own["reasoning_effort"] == "none" else self._own["reasoning_budget"]

    @functools.cached_property
    def reply(self) -> Reply:
        form, choice = self._format, self._own["tool_choice"]
        must_call = choice not in (None, "auto", "none")
        if must_call and self.start == "content":
            raise InvalidInput("A message that is continued cannot be made to call a tool.")
        may_think = self.start == "start" and (
            not (self._is_held or must_call) or self._is_asked_to_think
        )
        layouts = form.wrappers + (form.thought if may_think or self.start == "thought" else ())
        if self._shown:
            around = (*form.openings, form.separator or "", form.closing)
            layouts += (*form.calls, *around, form.argument or "", *(form.quotes or ()))
        return Reply(
            format=form,
            start=self.start,
            may_think=may_think,
            is_held=self._is_held,
            tools=tuple(each.tool for each in self._shown),
            must_call=must_call,
            parallel_calls=self._own["parallel_tool_calls"] and not isinstance(choice, Mapping),
            markers=self.prompter.markers_in(layouts),
        )

    @property
    def _is_asked_to_think(self) -> bool:
        """A family whose answers are always wrapped, such as gpt-oss, thinks unless told not to."""
        switches = [self._variables[name] for name in _THINKING_SWITCHES if name in self._variables]
        unasked = self._own["reasoning_budget"] or self._format.always_wrapped
        return bool(switches[0] if switches else unasked) and self.prompter.knows_thoughts

    @property
    def thinks_inline(self) -> bool:
        """Other markers than <think> are mostly control tokens, which no client would know."""
        is_asked = self._own["reasoning_format"] in ("none", "deepseek-legacy")
        is_held = self.reply.is_held or self.reply.must_call
        return is_asked and not is_held and self._format.thought == TAUGHT.thought

    @property
    def thinks_apart(self) -> bool:
        return not self.thinks_inline or self._own["reasoning_format"] != "none"

    @property
    def stop(self) -> tuple[str, ...]:
        """A model without a template may have no token that ends a turn of ChatML."""
        return (CHATML_END,) if self.prompter.template.source == CHATML else ()
