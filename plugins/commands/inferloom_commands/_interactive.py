"""Interactive chat."""

import bisect
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import attrs
import click

from inferloom import Chunk, Completion, Model
from inferloom.errors import InvalidInput
from inferloom_command_kit import note, standard_input, with_flag_names
from inferloom_commands._answers import Answerer
from inferloom_commands._inputs import Item

_HELP = (
    "Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves.\n"
    "End a line with \\ to go on in the next."
)


@attrs.define
class InteractiveChat:
    answerer: Answerer
    model: Model
    template: str
    _history: list[dict[str, str]] = attrs.field(factory=list, init=False)

    def run(self) -> None:
        is_typed = sys.stdin is not None and sys.stdin.isatty()
        if is_typed:
            note(_HELP)
        for text in _typed_turns() if is_typed else _piped_turns():
            if text.strip() in ("/exit", "/quit"):
                return
            if text.strip() == "/help":
                note(_HELP)
            elif text.strip() == "/clear":
                self._history.clear()
                note("The conversation is forgotten.")
            elif text.strip():
                try:
                    self._take_turn(self.template.replace("{}", text), can_interrupt=is_typed)
                except InvalidInput as error:
                    if not is_typed:
                        raise
                    note(with_flag_names(str(error)))

    def _take_turn(self, text: str, *, can_interrupt: bool) -> None:
        question = {"role": "user", "content": text}
        parts: list[Chunk | Completion] = []
        try:
            self._make_room(question)
            self.answerer.answer(self.model, self._prompt([*self._history, question]), parts)
        except KeyboardInterrupt:
            if not can_interrupt:
                raise
            note("Stopped.")
        if parts:
            answer = {"role": "assistant", "content": "".join(each.content for each in parts)}
            if thought := "".join(each.reasoning for each in parts):
                answer["reasoning_content"] = thought
            self._history += [question, answer]

    def _prompt(self, messages: list[dict[str, str]]) -> Any:
        return self.answerer.prompt(Item(index=0, messages=messages))

    def _make_room(self, question: dict[str, str]) -> None:
        """If the turn does not fit, forget the oldest turns until the rest takes half its room.

        Forgetting changes the prefix, so all that is left has to be prefilled again. With half
        free, the prefix cache serves many turns before that happens once more.
        """
        if not self._history:
            return
        model, options = self.model, self.answerer.options
        # A question that is too long by itself fails here, and nothing is forgotten for it.
        alone = model.prepare(self._prompt([question]), **options)
        answer_tokens = options.get("max_tokens", model.defaults["max_tokens"])
        room = alone.room - (1 if answer_tokens is None else answer_tokens)

        def history_tokens(start: int) -> int:
            prompt = self._prompt([*self._history[start:], question])
            return len(model.chat_tokens(prompt, **options)) - len(alone.tokens)

        if history_tokens(0) <= room:
            return
        starts = range(0, len(self._history), 2)
        turns = bisect.bisect(starts, False, key=lambda start: history_tokens(start) <= room // 2)
        del self._history[: 2 * turns]
        note(f"The context was full, so the oldest {2 * turns} messages are forgotten.")


def _piped_turns() -> Iterator[str]:
    lines: list[str] = []
    for line in standard_input().lines():
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines.clear()
    yield "\n".join(lines)


def _typed_turns() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and the arrow keys' history)

    was_interrupted = False
    while True:
        try:
            lines = [_ask("> ")]
            while lines[-1].endswith("\\"):
                lines[-1:] = [lines[-1][:-1], _ask(". ")]
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            # Only a second Ctrl-C leaves: the first may have been meant for the last answer.
            if was_interrupted:
                raise
            was_interrupted = True
            note("\nPress Ctrl-C again, or Ctrl-D, to leave.")
        else:
            was_interrupted = False
            yield "\n".join(lines)


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    click.echo(prompt, nl=False, err=True)
    return input()
