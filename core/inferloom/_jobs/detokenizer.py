"""Turns tokens into text that is safe to show: whole characters, and no part of a stop string."""

import codecs
import copy
from collections.abc import Iterable

from inferloom.errors import InvalidInput
from inferloom.tokenizer import Tokenizer

# No decoded text holds a surrogate, so these can stand in for control tokens.
_STAND_INS = range(0xD800, 0xE000)


class Detokenizer:
    """A control token has no text, but it can be part of a stop string or one of `markers`.

    What `add` and `flush` release is for `visible` and `spelled`, which drop or spell such tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: tuple[str, ...],
        *,
        drop_leading_space: bool,
        show_special: bool,
        markers: Iterable[int] = (),
    ):
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._token_count = len(tokenizer)
        self._drop_leading_space = drop_leading_space
        self._show_special = show_special
        self._partial_character = b""
        self._held = ""
        self._stand_ins: dict[int, str] = {}
        self._stops = {text: text for text in stop_strings}
        spellings = {}
        if self._token_count and not show_special:
            self._stops |= {self._with_stand_ins(text): text for text in stop_strings}
            for token in markers:
                spellings[ord(self._stand_in(token))] = tokenizer.decode([token], show_special=True)
        self._dropped = dict.fromkeys(map(ord, self._stand_ins.values()), "")
        self._spelled = self._dropped | spellings

    def _with_stand_ins(self, stop: str) -> str:
        tokenizer = self._tokenizer
        parts = list(tokenizer.markers.cut(stop, lambda start, end: True))
        for token in (part for part in parts if part in tokenizer.control_tokens):
            spelling = tokenizer.decode([int(token)], show_special=True)
            stop = stop.replace(spelling, self._stand_in(int(token)))
        return stop

    def _stand_in(self, token: int) -> str:
        if len(self._stand_ins) == len(_STAND_INS):
            raise InvalidInput(f"stop spells over {len(_STAND_INS):,} different control tokens.")
        return self._stand_ins.setdefault(token, chr(_STAND_INS[len(self._stand_ins)]))

    def fork(self) -> "Detokenizer":
        return copy.copy(self)

    def visible(self, released: str) -> str:
        return released.translate(self._dropped) if self._dropped else released

    def spelled(self, released: str) -> str:
        return released.translate(self._spelled) if self._spelled else released

    def add(self, token: int) -> str:
        """Return what this token releases."""
        if token >= self._token_count:  # a padding row of the head
            return ""
        if token in self._stand_ins:
            return self._release(self._held + self._broken_character() + self._stand_ins[token])
        piece = self._tokenizer.token_bytes(token, show_special=self._show_special)
        if piece and self._drop_leading_space:
            piece = piece.removeprefix(b" ")
            self._drop_leading_space = False
        data = self._partial_character + piece
        characters, used = codecs.utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        return self._release(self._held + characters)

    def flush(self) -> str:
        """Release what was held back, now that no more tokens come."""
        if self.stop_string is not None:
            return ""
        rest, self._held = self._held + self._broken_character(), ""
        return rest

    def _broken_character(self) -> str:
        broken, self._partial_character = self._partial_character, b""
        return broken.decode(errors="replace")

    def _release(self, pending: str) -> str:
        if not self._stops:
            return pending
        # The string that is complete first wins, so the cut does not depend on token boundaries.
        matches = [
            (start + len(form), start, stop)
            for form, stop in self._stops.items()
            if (start := pending.find(form)) >= 0
        ]
        if matches:
            _, end, self.stop_string = min(matches)
        else:
            end = self._start_of_possible_stop(pending)
        released, self._held = pending[:end], pending[end:]
        return released

    def _start_of_possible_stop(self, pending: str) -> int:
        for start in range(len(pending)):
            tail = pending[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(pending)
