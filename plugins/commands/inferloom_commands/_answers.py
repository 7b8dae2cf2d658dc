"""What `generate` and `chat` share: running prompts and printing their answers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import click

from inferloom import Completion, InferloomError, Model
from inferloom_commands import _bulk
from inferloom_commands._bulk_flags import BulkOptions
from inferloom_commands._formats import JsonLines, TextLines
from inferloom_commands._inputs import Inputs, Item
from inferloom_commands._job import Job, Record
from inferloom_commands._output import json_line, note, print_line, print_text
from inferloom_commands._tokens import note_tokens

_NOTHING = {"text": "", "tokens": []}


@attrs.frozen(kw_only=True)
class Answerer:
    options: Mapping[str, Any]
    as_json: bool
    verbose_prompt: bool

    opening: list[dict[str, str]] | None = None
    """The messages that each conversation starts with. None continues plain text."""

    def check_output(self, bulk: BulkOptions, *, one_each: bool) -> None:
        """Refuse options whose results the output has no room for."""
        if bulk.suffix == ".npy":
            raise click.UsageError("Only embed writes .npy files. Give -o a .txt or .jsonl file.")
        needs = {
            "--logprobs": "logprobs" in self.options,
            "--prompt-logprobs": self.options.get("prompt_logprobs"),
            "--n": one_each and self.options.get("n", 1) > 1,
        }
        for flag, needs_json in needs.items():
            if needs_json and not self.as_json:
                raise click.UsageError(f"{flag} needs --json here.")

    def run(self, origin: _bulk.Origin, inputs: Inputs, bulk: BulkOptions) -> None:
        job = Job(
            compute=self._records,
            failed={**_NOTHING, "finish_reason": "error"},
            blank={**_NOTHING, "finish_reason": "stop"},
        )
        if len(inputs.texts) == 1 and bulk.output is None and isinstance(origin.model, Model):
            (item,) = inputs.items()
            self.answer(origin.model, self.prompt(item), [])
        elif self.as_json or inputs.path is not None:
            _bulk.run(job, inputs, bulk, JsonLines() if self.as_json else TextLines(), origin)
        else:
            texts = map(self._plain_text, job.records(origin.model, inputs.items(), strict=True))
            _bulk.write_all(bulk, ("\n\n".join(texts) + "\n").encode())

    def prompt(self, item: Item) -> Any:
        """An input as a text or as messages. Its own system message wins over `opening`."""
        if self.opening is None:
            return item.text
        messages = item.messages
        if messages is None:
            messages = [{"role": "user", "content": item.text}]
        has_system = any(isinstance(one, dict) and one.get("role") == "system" for one in messages)
        return messages if has_system else [*self.opening, *messages]

    def answer(self, model: Model, prompt: Any, pieces: list[str]) -> None:
        """Print one prompt's answer. `pieces` keeps its text, even if it is interrupted."""
        if self.as_json or self.options.get("n", 1) > 1 or "beams" in self.options:
            (done,) = self._completions(model, [prompt])
            if done.error is not None:
                raise done.error
            pieces.append(done.text)
            record = {"index": 0, **_record(done)}
            print_line(json_line(record) if self.as_json else self._plain_text(record))
            _note_timings(done)
        else:
            self._stream(model, prompt, pieces)

    def _stream(self, model: Model, prompt: Any, pieces: list[str]) -> None:
        done = None
        try:
            with model.stream(self._shown(model, prompt), **self.options) as chunks:
                for chunk in chunks:
                    pieces.append(chunk.text)
                    print_text(chunk.text)
                    done = chunk.completion
        finally:
            if pieces:
                print_line()
        if done is not None:
            _note_timings(done)

    def _plain_text(self, record: Record) -> str:
        """Each of `n` answers, or the best beam."""
        answers = [record, *record.get("alternatives", ())][: self.options.get("n", 1)]
        return "\n\n".join(answer["text"] for answer in answers)

    def _records(self, model: Model, items: Iterable[Item]) -> Iterator[Record | InferloomError]:
        for done in self._completions(model, map(self.prompt, items)):
            yield done.error or _record(done)

    def _completions(self, model: Model, prompts: Iterable[Any]) -> Iterator[Completion]:
        each = model.generate_each if self.opening is None else model.chat_each
        shown = (self._shown(model, prompt) for prompt in prompts)
        return each(shown, errors="return", **self.options)

    def _shown(self, model: Model, prompt: Any) -> Any:
        if self.verbose_prompt:
            # A prompt that cannot be encoded fails again when it is run, and is reported then.
            with contextlib.suppress(InferloomError):
                if self.opening is None:
                    parse_special = self.options.get("parse_special", False)
                    tokens = model.tokenizer.encode(prompt, parse_special=parse_special)
                else:
                    tokens = model.chat_tokens(prompt, **self.options)
                note_tokens(model.tokenizer, tokens)
        return prompt


def _record(done: Completion) -> Record:
    """No timings are in it, so that the same run gives the same bytes."""
    record: Record = {"text": done.text, "tokens": done.tokens, "finish_reason": done.finish_reason}
    optional = {
        "prompt_tokens": done.usage.prompt_tokens,
        "stop_string": done.stop_string,
        "score": done.score,
        "alternatives": list(map(_record, done.alternatives)) or None,
    }
    for key, entries in (("logprobs", done.logprobs), ("prompt_logprobs", done.prompt_logprobs)):
        if entries is not None:
            optional[key] = [attrs.asdict(entry) for entry in entries]
    return record | {key: value for key, value in optional.items() if value is not None}


def _note_timings(done: Completion) -> None:
    usage = done.usage
    computed = usage.prompt_tokens - usage.cached_tokens
    # The first token comes with the prompt. An end token took a step, but is not in `tokens`.
    steps = len(done.tokens) - (done.finish_reason == "length" or done.stop_string is not None)
    note(
        f"prompt: {usage.prompt_tokens} tokens{_rate(computed, usage.prompt_seconds)}; "
        f"answer: {len(done.tokens)} tokens{_rate(steps, usage.generation_seconds)}"
        + ", cut at the limit"
        * (done.finish_reason == "length")
    )


def _rate(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:,.1f} a second" if tokens > 0 and seconds > 0 else ""
