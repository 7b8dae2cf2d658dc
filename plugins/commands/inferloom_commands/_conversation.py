"""Interactive chat."""

import contextlib
import sys
from collections.abc import Iterator

import attrs
import click

from inferloom import Model
from inferloom.errors import ContextOverflow, InvalidInput
from inferloom_command_kit import Item, note, standard_input, with_flag_names
from inferloom_commands._answers import Answerer

_HELP = (
    "Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves.\n"
    "End a line with \\ to go on in the next."
)


@attrs.define
class Conversation:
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
        pieces: list[str] = []
        try:
            self._answer(question, pieces)
        except KeyboardInterrupt:
            if not can_interrupt:
                raise
            note("Stopped.")
        if pieces:
            self._history += [question, {"role": "assistant", "content": "".join(pieces)}]

    def _answer(self, question: dict[str, str], pieces: list[str]) -> None:
        """Answer with as much of the history as the context has room for."""
        forgotten = 0
        while True:
            messages = [*self._history[forgotten:], question]
            try:
                prompt = self.answerer.prompt(Item(index=0, messages=messages))
                self.answerer.answer(self.model, prompt, pieces)
                break
            except ContextOverflow:
                if forgotten == len(self._history):
                    raise
                forgotten += 2
        if forgotten:
            del self._history[:forgotten]
            note(f"The context was full, so the oldest {forgotten} messages are forgotten.")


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
