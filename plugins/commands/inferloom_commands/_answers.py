"""What `generate` and `chat` share: running prompts and printing their answers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import click

from inferloom import Completion, InferloomError
from inferloom_commands import _bulk
from inferloom_commands._bulk_flags import BulkOptions
from inferloom_commands._formats import JsonLines, TextLines
from inferloom_commands._inputs import Inputs, Item
from inferloom_commands._job import Job, Record
from inferloom_commands._output import json_line, note, print_line, print_text
from inferloom_commands._tokens import note_tokens

_NOTHING = {"text": "", "tokens": []}


def check_output(options: Mapping[str, Any], *, as_json: bool, one_each: bool) -> None:
    """Refuse options whose results plain text has no room for."""
    needs = {
        "--logprobs": "logprobs" in options,
        "--prompt-logprobs": options.get("prompt_logprobs"),
        "--n": one_each and options.get("n", 1) > 1,
    }
    for flag, needs_json in needs.items():
        if needs_json and not as_json:
            raise click.UsageError(f"{flag} needs --json here.")


@attrs.frozen(kw_only=True)
class Answerer:
    origin: _bulk.Origin
    options: Mapping[str, Any]

    prompt: Callable[[Item], Any]
    """An input as `each` and `Model.stream` take it."""

    each: Callable[..., Iterable[Completion]]

    verbose_tokens: Callable[[Any], Sequence[int]] | None
    """Under --verbose-prompt, a prompt's tokens."""

    def run(self, inputs: Inputs, bulk: BulkOptions, *, as_json: bool) -> None:
        job = Job(
            compute=self._records,
            failed={**_NOTHING, "finish_reason": "error"},
            blank={**_NOTHING, "finish_reason": "stop"},
        )
        if len(inputs.texts) == 1 and bulk.output is None:
            (item,) = inputs.items()
            self.answer(self.prompt(item), [], as_json=as_json)
        elif as_json or inputs.path is not None:
            _bulk.run(job, inputs, bulk, JsonLines() if as_json else TextLines(), self.origin)
        else:
            texts = map(self._plain_text, job.records(inputs.items(), strict=True))
            _bulk.write_all(bulk, ("\n\n".join(texts) + "\n").encode())

    def answer(self, prompt: Any, pieces: list[str], *, as_json: bool) -> None:
        """Print one prompt's answer. `pieces` keeps its text, even if it is interrupted."""
        self._show(prompt)
        if as_json or self.options.get("n", 1) > 1 or self.options.get("beams", 1) > 1:
            (done,) = self.each([prompt], errors="return", **self.options)
            if done.error is not None:
                raise done.error
            pieces.append(done.text)
            record = {"index": 0, **_record(done)}
            print_line(json_line(record) if as_json else self._plain_text(record))
            _note_timings(done)
        else:
            self._stream(prompt, pieces)

    def _stream(self, prompt: Any, pieces: list[str]) -> None:
        done = None
        try:
            with contextlib.closing(self.origin.model.stream(prompt, **self.options)) as chunks:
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

    def _records(self, items: Iterable[Item]) -> Iterator[Record | InferloomError]:
        prompts = (self._show(self.prompt(item)) for item in items)
        for done in self.each(prompts, errors="return", **self.options):
            yield done.error or _record(done)

    def _show(self, prompt: Any) -> Any:
        if self.verbose_tokens is not None:
            # A prompt that has no tokens fails again when it is run, and is reported then.
            with contextlib.suppress(InferloomError):
                note_tokens(self.origin.model.tokenizer, self.verbose_tokens(prompt))
        return prompt


def _record(done: Completion) -> Record:
    """No timings are in it, so that the same run gives the same bytes."""
    optional = {
        "prompt_tokens": done.usage.prompt_tokens,
        "stop_string": done.stop_string,
        "score": done.score,
        "logprobs": done.logprobs and list(map(attrs.asdict, done.logprobs)),
        "prompt_logprobs": done.prompt_logprobs and list(map(attrs.asdict, done.prompt_logprobs)),
        "alternatives": list(map(_record, done.alternatives)) or None,
    }
    record = {"text": done.text, "tokens": done.tokens, "finish_reason": done.finish_reason}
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
