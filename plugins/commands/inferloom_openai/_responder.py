"""The envelope that OpenAI's completions and chat completions share, whole or as events."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from inferloom import Chunk, Completion, Model
from inferloom_openai._choices import ChatChoice, Echo, TextChoice
from inferloom_openai._tokens import JsonObject


class Responder:
    """Give each chunk of one stream to `events`; or to `add`, and then take the `whole`."""

    def __init__(self, name: str, choices: Sequence[ChatChoice | TextChoice], per_prompt: int):
        self._is_chat = isinstance(choices[0], ChatChoice)
        self._choices, self._per_prompt = choices, per_prompt
        self._done: dict[int, Completion] = {}
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created, self._name = int(time.time()), name

    @classmethod
    def for_chat(cls, model: Model, name: str, per_prompt: int = 1) -> Self:
        return cls(name, [ChatChoice(model.tokenizer) for _ in range(per_prompt)], per_prompt)

    @classmethod
    def for_prompts(
        cls,
        model: Model,
        name: str,
        prompts: Sequence[tuple[object, Sequence[int]]],
        options: Mapping[str, Any],
        *,
        echo: bool,
    ) -> Self:
        """A prompt is what was given, and its ids."""
        per_prompt = options.get("n") or 1
        echoes = (Echo(*each) if echo else None for each in prompts for _ in range(per_prompt))
        return cls(name, [TextChoice(model, options, each) for each in echoes], per_prompt)

    def add(self, chunk: Chunk) -> None:
        self._choices[chunk.index].add(chunk)
        if chunk.completion is not None:
            self._done[chunk.index] = chunk.completion

    def events(self, chunk: Chunk) -> list[JsonObject]:
        self.add(chunk)
        deltas = self._choices[chunk.index].deltas(chunk)
        events = [self._envelope([each], is_event=True) for each in deltas]
        if chunk.completion is not None:
            events[-1]["timings"] = timings(chunk.completion)
        return events

    def usage_event(self) -> JsonObject:
        return self._envelope([], is_event=True) | self._totals()

    def whole(self) -> JsonObject:
        choices = [
            self._choices[index].whole(index, done) for index, done in sorted(self._done.items())
        ]
        return self._envelope(choices, is_event=False) | self._totals()

    def _envelope(self, choices: list[JsonObject], *, is_event: bool) -> JsonObject:
        kind = "chat.completion" + ".chunk" * is_event if self._is_chat else "text_completion"
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._name,
            "choices": choices,
        }

    def _totals(self) -> JsonObject:
        done = self._done
        prompts = [each.usage for index, each in done.items() if index % self._per_prompt == 0]
        given = sum(each.prompt_tokens for each in prompts)
        made = sum(len(each.tokens) for each in done.values())
        usage: JsonObject = {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }
        if thought := sum(each.usage.reasoning_tokens for each in done.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return {"usage": usage, "timings": timings(done[0])}


def timings(done: Completion) -> JsonObject:
    """llama-server's addition to an answer."""
    usage = done.usage
    computed, made = usage.prompt_tokens - usage.cached_tokens, len(done.tokens)

    def speed(stage: str, tokens: int, seconds: float) -> JsonObject:
        return {
            f"{stage}_ms": 1000 * seconds,
            f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
            f"{stage}_per_second": tokens / seconds if seconds else 0.0,
        }

    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **speed("prompt", computed, usage.prompt_seconds),
        "predicted_n": made,
        **speed("predicted", usage.decode_steps, usage.generation_seconds),
    }
