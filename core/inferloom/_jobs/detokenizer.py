"""Turns tokens into text that is safe to show: whole characters, and no part of a stop string."""

import codecs
import copy

from inferloom.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: tuple[str, ...],
        *,
        drop_leading_space: bool,
        show_special: bool,
    ):
        self.text = ""
        """What has been released."""
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._token_count = len(tokenizer)
        self._stop_strings = stop_strings
        self._drop_leading_space = drop_leading_space
        self._show_special = show_special
        self._partial_character = b""
        self._held = ""

    def fork(self) -> "Detokenizer":
        return copy.copy(self)

    def add(self, token: int) -> str:
        """Return the text that this token releases."""
        if token >= self._token_count:  # a padding row of the head
            return ""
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
        rest = self._held + self._partial_character.decode(errors="replace")
        self._held, self._partial_character = "", b""
        self.text += rest
        return rest

    def _release(self, pending: str) -> str:
        if not self._stop_strings:
            self.text += pending
            return pending
        # The string that is complete first wins, so the cut does not depend on token boundaries.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stop_strings
            if (start := pending.find(stop)) >= 0
        ]
        if matches:
            _, end, self.stop_string = min(matches)
        else:
            end = self._start_of_possible_stop(pending)
        released, self._held = pending[:end], pending[end:]
        self.text += released
        return released

    def _start_of_possible_stop(self, pending: str) -> int:
        for start in range(len(pending)):
            tail = pending[start:]
            if any(stop.startswith(tail) for stop in self._stop_strings):
                return start
        return len(pending)
