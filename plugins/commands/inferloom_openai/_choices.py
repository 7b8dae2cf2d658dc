"""One answer, as a choice of OpenAI's chat completions or of its completions."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from inferloom import Chunk, Completion, Model, Tokenizer
from inferloom.results import CallDelta
from inferloom_openai._tokens import JsonObject, LogprobColumns, logprob_entries, spelled


class ChatChoice:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._has_begun = False
        self._calls: list[list[CallDelta]] = []

    def add(self, chunk: Chunk) -> None:
        """A call that was cut is shown too, and only the chunks have it."""
        for delta in chunk.call_deltas:
            if delta.index == len(self._calls):
                self._calls.append([])
            self._calls[-1].append(delta)

    def whole(self, index: int, done: Completion) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": done.content}
        if done.reasoning:
            message["reasoning_content"] = done.reasoning
        if self._calls:
            calls = [
                _call(call[0], "".join(each.arguments for each in call)) for call in self._calls
            ]
            message |= {"content": done.content or None, "tool_calls": calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(done),
            "finish_reason": self._finish_reason(done),
        }

    def deltas(self, chunk: Chunk) -> list[JsonObject]:
        """What a chunk releases, one item to an event."""
        texts = {"reasoning_content": chunk.reasoning, "content": chunk.content}
        deltas: list[JsonObject] = [{key: text} for key, text in texts.items() if text]
        for each in chunk.call_deltas:
            piece = (
                {"function": {"arguments": each.arguments}} if each.arguments else _call(each, "")
            )
            deltas.append({"tool_calls": [{"index": each.index} | piece]})
        blank = {"index": chunk.index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [blank | {"delta": delta} for delta in deltas]
        if chunk.logprobs:
            choices = choices or [dict(blank)]
            choices[0]["logprobs"] = self._logprobs(chunk)
        if not self._has_begun:
            self._has_begun = True
            choices.insert(0, blank | {"delta": {"role": "assistant", "content": ""}})
        if chunk.completion is not None:
            choices.append(blank | {"finish_reason": self._finish_reason(chunk.completion)})
        return choices

    def _logprobs(self, part: Chunk | Completion) -> JsonObject | None:
        if part.logprobs is None:
            return None
        return {"content": logprob_entries(self._tokenizer, part.logprobs)}

    def _finish_reason(self, done: Completion) -> str:
        has_called = done.finish_reason == "stop" and 0 < len(self._calls) == len(done.tool_calls)
        return "tool_calls" if has_called else done.finish_reason


def _call(first: CallDelta, arguments: str) -> JsonObject:
    function = {"name": first.name, "arguments": arguments}
    return {"id": first.id, "type": "function", "function": function}


@attrs.frozen
class Echo:
    given: object
    ids: Sequence[int]


class TextChoice:
    def __init__(self, model: Model, options: Mapping[str, Any], echo: Echo | None):
        self._tokenizer = model.tokenizer
        self._echo = echo
        self._columns = None
        if options.get("logprobs") is not None:
            self._columns = LogprobColumns(
                model.tokenizer,
                starts_text=model.info.is_encoder_decoder,
                show_special=options.get("show_special", False),
            )

    def add(self, chunk: Chunk) -> None:
        pass

    def whole(self, index: int, done: Completion) -> JsonObject:
        return self._render(index, done, done)

    def deltas(self, chunk: Chunk) -> list[JsonObject]:
        done = chunk.completion
        if self._echo and self._columns:
            # The prompt's log-probabilities come first here, but only with the whole answer.
            return [self.whole(chunk.index, done)] if done else []
        return (
            [self._render(chunk.index, chunk, done)] if chunk.text or chunk.logprobs or done else []
        )

    def _render(self, index: int, part: Chunk | Completion, done: Completion | None) -> JsonObject:
        opening = self._take_echo(done)
        if self._columns:
            self._columns.add(part.logprobs or ())
        return {
            "index": index,
            "text": opening + part.text,
            "logprobs": self._columns and self._columns.take(),
            "finish_reason": part.finish_reason,
        }

    def _take_echo(self, done: Completion | None) -> str:
        echo, self._echo = self._echo, None
        if echo is None:
            return ""
        text = echo.given
        if not isinstance(text, str):
            text = spelled(self._tokenizer, echo.ids, show_special=False)
        if self._columns and done:
            self._columns.add_prompt(text, echo.ids, done.prompt_logprobs or ())
        return text
