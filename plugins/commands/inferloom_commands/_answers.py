"""What `generate` and `chat` share: running prompts and printing their answers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import attrs
import click

from inferloom import Chunk, Completion, InferloomError, Model
from inferloom.chat import Conversation
from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    Runner,
    json_line,
    load_model,
    note,
    open_runner,
    print_line,
)
from inferloom_commands._bulk import run_bulk, write_output
from inferloom_commands._bulk_flags import BulkOptions
from inferloom_commands._inputs import Inputs, Item
from inferloom_commands._job import Job
from inferloom_commands._tokens import note_tokens

_NO_ANSWER = {"text": "", "tokens": []}
_COLUMNS = {"answer": "text", "finish_reason": "finish_reason"}


@attrs.frozen(kw_only=True)
class Answerer:
    options: Mapping[str, Any]
    as_json: bool
    as_table: bool
    verbose_prompt: bool

    opening: list[dict[str, str]] | None = None
    """The messages that each conversation starts with. None continues plain text."""

    @classmethod
    def from_flags(
        cls,
        options: Mapping[str, Any],
        model_options: ModelOptions,
        bulk: BulkOptions,
        *,
        json_flag: bool,
        verbose_prompt: bool,
        opening: list[dict[str, str]] | None = None,
    ) -> Self:
        adapter = model_options.adapter(options.get("adapter"))
        return cls(
            options={**options, "adapter": adapter} if adapter else options,
            as_json=json_flag or bulk.implies_json,
            as_table=bulk.wants_table(json_flag=json_flag),
            verbose_prompt=verbose_prompt,
            opening=opening,
        )

    def check_output(self, bulk: BulkOptions, *, one_each: bool) -> None:
        """Refuse options whose results the output's format cannot hold."""
        bulk.refuse_matrix()
        needs = {
            "--logprobs": "logprobs" in self.options,
            "--prompt-logprobs": self.options.get("prompt_logprobs"),
            "--n": (one_each or self.as_table) and self.options.get("n", 1) > 1,
        }
        for flag, needs_json in needs.items():
            if needs_json and self.as_table:
                raise click.UsageError(f"A table has no place for {flag}. Give -o a .jsonl file.")
            if needs_json and not self.as_json:
                raise click.UsageError(f"{flag} needs --json here.")

    def run(
        self,
        inputs: Inputs,
        bulk: BulkOptions,
        model_options: ModelOptions,
        registry: Registry,
        cluster: ClusterOptions | None,
    ) -> None:
        if len(inputs.texts) == 1 and bulk.output is None:
            (item,) = inputs.items()
            with load_model(model_options, registry) as model:
                self.answer(model, self.prompt(item), [])
            return
        job = Job(
            compute=self._records,
            failed={**_NO_ANSWER, "finish_reason": "error"},
            blank={**_NO_ANSWER, "finish_reason": "stop"},
        )
        with open_runner(model_options, registry, cluster) as runner:
            if self.as_json or self.as_table or inputs.path is not None:
                run_bulk(
                    job,
                    inputs,
                    bulk,
                    runner,
                    model_options=model_options,
                    registry=registry,
                    settings=self._settings(runner, model_options),
                    format="json" if self.as_json else "text",
                    columns=_COLUMNS if self.as_table else None,
                )
            else:
                texts = map(self._plain_text, job.records(runner, inputs.items(), strict=True))
                write_output(bulk, ("\n\n".join(texts) + "\n").encode())

    def _settings(self, runner: Runner, model_options: ModelOptions) -> dict[str, Any]:
        """What a resumed run must have in common with this one."""
        if self.opening is None:
            return {"command": "generate", **self.options}
        given_template = model_options.keywords.get("chat_template")
        return {
            "command": "chat",
            "system": self.opening[0]["content"] if self.opening else None,
            "chat_template": given_template or runner.tokenizer.chat_template,
            **self.options,
        }

    def prompt(self, item: Item) -> Any:
        """An input as a text or as messages. Its own system message wins over `opening`."""
        if self.opening is None:
            return item.text
        messages = item.messages
        if messages is None:
            messages = [{"role": "user", "content": item.text}]
        has_system = any(isinstance(one, dict) and one.get("role") == "system" for one in messages)
        return messages if has_system else [*self.opening, *messages]

    def answer(self, model: Model, prompt: Any, parts: list[Chunk | Completion]) -> None:
        """Print one prompt's answer. `parts` keeps it, even if it is interrupted."""
        if self.as_json or self.options.get("n", 1) > 1 or "beams" in self.options:
            (done,) = self._completions(model, [prompt])
            if done.error is not None:
                raise done.error
            parts.append(done)
            record = {"index": 0, **self._record(done)}
            print_line(json_line(record) if self.as_json else self._plain_text(record))
            _note_timings(done)
        else:
            self._stream(model, prompt, parts)

    def _stream(self, model: Model, prompt: Any, parts: list[Chunk | Completion]) -> None:
        done, is_thinking = None, False
        options = self._options_for(model)
        try:
            with model.stream(self._with_tokens_noted(model, prompt), **options) as chunks:
                for chunk in chunks:
                    parts.append(chunk)
                    if chunk.reasoning:
                        note(chunk.reasoning, end="")
                        is_thinking = True
                    if is_thinking and (self._text_of(chunk) or chunk.completion):
                        note("")
                        is_thinking = False
                    print_line(self._text_of(chunk), end="")
                    done = chunk.completion
        finally:
            if parts:
                print_line()
        if done is not None:
            _note_timings(done)

    def _options_for(self, model: Model) -> Mapping[str, Any]:
        """As on the server, <think> text stays in the answer unless --reasoning-format is given."""
        is_chat_option = model.options["reasoning_format"].only_for == "chat"
        if self.opening is None or not is_chat_option or model.info.is_encoder_decoder:
            return self.options
        return {"reasoning_format": "none", **self.options}

    def _text_of(self, part: Chunk | Completion) -> str:
        return part.text if self.options.get("show_special") else part.content

    def _plain_text(self, record: dict[str, Any]) -> str:
        """Each of `n` answers, or the best beam."""
        answers = [record, *record.get("alternatives", ())][: self.options.get("n", 1)]
        return "\n\n".join(answer["text"] for answer in answers)

    def _records(
        self, model: Model, items: Iterable[Item]
    ) -> Iterator[dict[str, Any] | InferloomError]:
        for done in self._completions(model, map(self.prompt, items)):
            yield done.error or self._record(done)

    def _completions(self, model: Model, prompts: Iterable[Any]) -> Iterator[Completion]:
        each = model.generate_each if self.opening is None else model.chat_each
        noted = (self._with_tokens_noted(model, prompt) for prompt in prompts)
        return each(noted, errors="return", **self._options_for(model))

    def _with_tokens_noted(self, model: Model, prompt: Any) -> Any:
        if self.verbose_prompt:
            # A prompt that cannot be prepared fails again when it is run, and is reported then.
            with contextlib.suppress(InferloomError):
                # Unchecked, a list of numbers in place of messages would pass for token ids.
                given = prompt if self.opening is None else Conversation(prompt)
                prompt = model.prepare(given, **self.options)
                note_tokens(model.tokenizer, prompt.tokens)
        return prompt

    def _record(self, done: Completion) -> dict[str, Any]:
        """A completion without its timings, so that the same run gives the same bytes."""
        record: dict[str, Any] = {
            "text": self._text_of(done),
            "tokens": done.tokens,
            "finish_reason": done.finish_reason,
        }
        optional = {
            "reasoning": done.reasoning or None,
            "prompt_tokens": done.usage.prompt_tokens,
            "stop_string": done.stop_string,
            "score": done.score,
            "alternatives": list(map(self._record, done.alternatives)) or None,
        }
        for key in ("logprobs", "prompt_logprobs"):
            if (entries := getattr(done, key)) is not None:
                optional[key] = [attrs.asdict(entry) for entry in entries]
        return record | {key: value for key, value in optional.items() if value is not None}


def _note_timings(done: Completion) -> None:
    usage = done.usage
    computed = usage.prompt_tokens - usage.cached_tokens
    decode_rate = _rate(usage.decode_steps, usage.generation_seconds)
    ending = ", cut at the limit" if done.finish_reason == "length" else ""
    note(
        f"prompt: {usage.prompt_tokens} tokens{_rate(computed, usage.prompt_seconds)}; "
        f"answer: {len(done.tokens)} tokens{decode_rate}{ending}"
    )


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:,.1f} a second" if tokens > 0 and seconds > 0 else ""
