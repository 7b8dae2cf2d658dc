"""Reads a CSV file as people and spreadsheets save it.

`csv.Sniffer` guesses from counts of characters, which prose misleads. The name of the wanted
column is better evidence: the delimiter is the one that makes it a cell, and that row the header.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator, Sequence

import attrs

from inferloom.errors import InvalidInput
from inferloom_files import MAX_LINE_CHARACTERS

MAX_HEADER_LINE = 100

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_NO_DELIMITER = "\0"  # no text file holds it
_OPENING_CHARACTERS = 1 << 20
_TITLE_LINES = 5


@attrs.frozen
class _Row:
    line: int
    delimiter: str
    cells: list[str]


class Table:
    """The header is the row that has one of `names`. `column` is where it has it."""

    def __init__(self, lines: Iterator[str], names: Sequence[str], source: str):
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._source = source
        opening = _opening(lines)
        declared = (
            re.match(r'"?sep=([^"])"?[,;\t]*$', opening[0], re.IGNORECASE) if opening else None
        )
        if declared:
            opening[0] = ""
        found = self._find_header(opening, declared[1] if declared else "".join(_DELIMITERS), names)
        self.header_line = found.line
        self.has_title = any(line.strip(' ,;\t"') for line in opening[: found.line - 1])
        # With one column, no delimiter is in use, so a program may leave any of them unquoted.
        has_columns = len(found.cells) > 1
        self.delimiter = found.delimiter if has_columns else ","
        self.header = found.cells
        self._rows = self._parse(
            itertools.chain(opening[found.line - 1 :], lines),
            delimiter=found.delimiter if has_columns else _NO_DELIMITER,
            is_spaced=f"{found.delimiter} " in opening[found.line - 1],
        )
        next(self._rows)
        places = places_of(names, self.header)
        exact = [place for place in places if self.header[place].strip() in names]
        if len(places) > 1 and (len(names) > 1 or len(exact) != 1):
            shown = " and ".join(repr(self.header[place]) for place in places[:5])
            raise InvalidInput(
                f"{source}, line {found.line}: the columns {shown} could each be the input. "
                "Choose one with --field, or rename one."
            )
        self.column = (exact or places)[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not empty, with the line on which it starts."""
        return (row for row in self._rows if any(map(str.strip, row[1])))

    def _find_header(self, opening: list[str], delimiters: str, names: Sequence[str]) -> _Row:
        rows = [row for delimiter in delimiters for row in _loose_rows(opening, delimiter)]
        matches = [row for row in rows if places_of(names, row.cells)]
        if not matches:
            widest = max(rows, key=lambda row: (_filled(row), -row.line), default=None)
            hint = "It is empty."
            if widest and _filled(widest):
                hint = f"Line {widest.line} has {_shown(widest)}."
            raise InvalidInput(
                f"{self._source} has no column named {' or '.join(map(repr, names))} in its first "
                f"{MAX_HEADER_LINE} lines. {hint} Name a column of the header with --field."
            )
        matches.sort(key=lambda row: (row.line, -len(row.cells)))
        first = matches[0]
        # A title may be the column's name, but it stands alone in its row.
        near = (row for row in matches if row.line <= first.line + _TITLE_LINES)
        found = next((row for row in near if any(map(str.strip, row.cells[1:]))), first)
        rivals = [row.delimiter for row in matches if row.line == found.line and row.cells[1:]]
        if len(rivals) > 1:
            raise InvalidInput(
                f"{self._source}, line {found.line}: the columns could be set apart by "
                f"{' or by '.join(map(_DELIMITERS.__getitem__, rivals))}. "
                "Say which with a first line such as sep=;"
            )
        # A cell such as "text" may be data. A title is narrower than its table, unlike a header.
        above = (row for row in rows if row.line < found.line and row.delimiter == found.delimiter)
        widest = max(above, key=_filled, default=None)
        if len(names) > 1 and widest and _filled(widest) >= max(2, _filled(found)):
            raise InvalidInput(
                f"{self._source}: the header could be line {widest.line}, which has "
                f"{_shown(widest)}, or line {found.line}, which has {_shown(found)}. "
                "Name a column of the header with --field."
            )
        return found

    def _parse(
        self, lines: Iterator[str], *, delimiter: str, is_spaced: bool
    ) -> Iterator[tuple[int, list[str]]]:
        start, characters = self.header_line, 0

        def bounded() -> Iterator[str]:
            nonlocal characters
            for line in lines:
                characters += len(line) + 1
                if characters > MAX_LINE_CHARACTERS:
                    raise csv.Error(f"it has over {MAX_LINE_CHARACTERS:,} characters")
                yield f"{line}\n"

        reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in reader:
                yield start, cells
                start, characters = self.header_line + reader.line_num, 0
        except csv.Error as error:
            cause = "text follows a closing quote" if "expected after" in str(error) else error
            raise InvalidInput(
                f"{self._source}, line {start:,}: the row cannot be read ({cause}). A cell that "
                'starts with " must end with one, and have any other written twice.'
            ) from None


def places_of(names: Sequence[str], cells: Sequence[str]) -> list[int]:
    """Where a row has one of `names`, whatever the letter case and the spaces around it."""
    wanted = {name.strip().casefold() for name in names}
    return [place for place, cell in enumerate(cells) if cell.strip().casefold() in wanted]


def _opening(lines: Iterator[str]) -> list[str]:
    opening, characters = [], 0
    for line in itertools.islice(lines, MAX_HEADER_LINE):
        opening.append(line)
        if (characters := characters + len(line)) > _OPENING_CHARACTERS:
            break
    return opening


def _loose_rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """The rows as they would be under a delimiter that may be the wrong one."""
    ended = (f"{line[:_OPENING_CHARACTERS]}\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True)
    start = 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            yield _Row(start, delimiter, cells)
            start = reader.line_num + 1


def _filled(row: _Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _shown(row: _Row) -> str:
    return repr(row.cells[:20])[1:-1][:300]
