"""The inputs of a bulk run: texts from arguments, the lines of a file, or JSON lines."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom_command_kit import note, standard_input
from inferloom_commands._prompts import STANDARD_INPUT

TEXT_FIELDS = ("text", "prompt", "input")
MAX_ID_CHARACTERS = 4096


@attrs.frozen(kw_only=True)
class Item:
    """One input: a text, a conversation, or the reason why its line is neither."""

    index: int
    text: str = ""
    messages: list[Any] | None = None
    error: InvalidInput | None = None

    is_blank: bool = False
    """Whether its line has only whitespace."""

    passed: Mapping[str, Any] = attrs.field(factory=dict)
    """Fields that are copied to its output line, such as `id`."""


@attrs.frozen(kw_only=True)
class Inputs:
    """The `texts` of the arguments, or else the lines of the file at `path`."""

    texts: Sequence[str] = ()
    path: str | None = None
    is_json: bool = False
    field: str | None = None
    template: str = "{}"
    takes_messages: bool = False

    def items(self, start: int = 0) -> Iterator[Item]:
        last_blanks = 0
        for index, line in enumerate(_lines(self)):
            last_blanks = 0 if line.strip() else last_blanks + 1
            if index >= start:
                is_json = self.is_json and line.strip()
                yield self._from_json(index, line) if is_json else self._from_text(index, line, {})
        if last_blanks and self.path is not None:
            note(f"The input ends with blank lines ({last_blanks:,}), and each gets a result.")

    def _from_text(self, index: int, text: str, passed: Mapping[str, Any]) -> Item:
        return Item(
            index=index,
            text=self.template.replace("{}", text),
            is_blank=self.path is not None and not text.strip(),
            passed=passed,
        )

    def _from_json(self, index: int, line: str) -> Item:
        passed: dict[str, Any] = {}
        try:
            content = _decoded(line)
            if isinstance(content, dict):
                passed = _id_of(content)
                content = self._content_of(content)
            elif not isinstance(content, str):
                raise InvalidInput("The line must be a JSON object or string.")
        except InvalidInput as error:
            return Item(index=index, error=error, passed=passed)
        if isinstance(content, str):
            return self._from_text(index, content, passed)
        return Item(index=index, messages=content, passed=passed)

    def _content_of(self, record: Mapping[str, Any]) -> str | list[Any]:
        usual = [*TEXT_FIELDS, "messages"] if self.takes_messages else TEXT_FIELDS
        known = [self.field] if self.field else usual
        found = [name for name in known if name in record]
        if len(found) != 1:
            raise InvalidInput(
                f"The line needs exactly one of the keys {', '.join(map(repr, known))}, and has "
                f"{', '.join(map(repr, record)) or 'none':.200}. Choose a key with --field."
            )
        content = record[found[0]]
        if isinstance(content, str):
            return content
        if not (self.takes_messages and isinstance(content, list)):
            raise InvalidInput(f"The value of {found[0]!r} must be a string.")
        if self.template != "{}":
            raise InvalidInput("--template applies to texts, but this line holds messages.")
        return content


def can_be_read_twice(inputs: Inputs) -> bool:
    return inputs.path is None or (inputs.path != STANDARD_INPUT and Path(inputs.path).is_file())


@contextlib.contextmanager
def rereadable(inputs: Inputs) -> Iterator[Inputs]:
    """The same inputs in a form that can be read twice: a pipe's go to a temporary file."""
    if can_be_read_twice(inputs):
        yield inputs
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "inputs")
        with files.write_whole(copy) as stream:
            stream.writelines(f"{line}\n".encode() for line in _lines(inputs))
        yield attrs.evolve(inputs, path=str(copy))


def count_and_hash(inputs: Inputs) -> tuple[int, str]:
    """This pass also finds a bad encoding before any work is done."""
    count, digest = 0, hashlib.sha256()
    for line in _lines(inputs):
        count += 1
        digest.update(f"{len(line)}:{line}".encode())
    return count, digest.hexdigest()


def _lines(inputs: Inputs) -> Iterator[str]:
    if inputs.path is None:
        yield from inputs.texts
    elif inputs.path == STANDARD_INPUT:
        yield from standard_input().lines()
    else:
        with files.open_text(inputs.path) as reader:
            yield from reader.lines()


def _decoded(line: str) -> Any:
    try:
        # Files that were joined with `cat` have a byte order mark where each began.
        return json.loads(line.removeprefix("\ufeff"))
    except RecursionError:
        raise InvalidInput("The line is nested too deeply to be read as JSON.") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"The line is not JSON: {error.msg} at column {error.colno}. "
            "--jsonl takes one object on each line; --lines takes plain text."
        ) from None
    except ValueError as error:
        raise InvalidInput(f"The line cannot be read as JSON: {error}.") from None


def _id_of(record: Mapping[str, Any]) -> dict[str, Any]:
    if "id" not in record:
        return {}
    with contextlib.suppress(RecursionError, ValueError):
        if len(json.dumps(record["id"], allow_nan=False)) <= MAX_ID_CHARACTERS:
            return {"id": record["id"]}
    raise InvalidInput(f"The id must be valid JSON of at most {MAX_ID_CHARACTERS:,} characters.")
