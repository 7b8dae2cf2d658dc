"""Splits an answer into content and tool calls as it comes. The grammar vouches for its form."""

import re
import secrets
import string

from inferloom_server._bodies import JsonObject

_CALL_OPENING = re.compile(r'"name": "([^"]+)", "\w+": ')

# Mistral's templates take no other kind of id.
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


class CallReader:
    def __init__(self, opener: str | None, *, only_at_start: bool = False):
        self.call_count = 0
        self._opener = opener
        self._only_at_start = only_at_start
        self._opened = False
        self._held = ""
        self._arguments: _JsonEnd | None = None

    @property
    def has_whole_calls(self) -> bool:
        return self.call_count > 0 and self._arguments is None

    def read(self, text: str, *, last: bool) -> list[JsonObject]:
        """Return the deltas of OpenAI's stream that this text releases."""
        self._held += text
        content = "" if self._opened else self._take_content(last)
        deltas: list[JsonObject] = [{"content": content}] if content else []
        while self._opened and (call := self._take_call_piece()):
            deltas.append({"tool_calls": [{"index": self.call_count - 1} | call]})
        return deltas

    def _take_content(self, last: bool) -> str:
        held, opener = self._held, self._opener
        if self._only_at_start and opener and not opener.startswith(held[: len(opener)]):
            opener = self._opener = None
        end = len(held)
        if opener and opener in held:
            self._opened = True
            end = held.index(opener)
        elif opener and not last:
            start = held.rfind(opener[0])
            end = start if start >= 0 and opener.startswith(held[start:]) else end
        self._held = held[end:]
        return held[:end]

    def _take_call_piece(self) -> JsonObject | None:
        if self._arguments is not None:
            end = self._arguments.find(self._held)
            piece = self._held[:end]
            self._held = self._held[len(piece) :]
            if end is not None:
                self._arguments = None
            return {"function": {"arguments": piece}} if piece else None
        opening = _CALL_OPENING.search(self._held)
        if opening is None:
            return None
        self._held = self._held[opening.end() :]
        self._arguments = _JsonEnd()
        self.call_count += 1
        return {
            "id": "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH)),
            "type": "function",
            "function": {"name": opening[1], "arguments": ""},
        }


class _JsonEnd:
    """Finds where a JSON object ends, given its text piece by piece."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find(self, piece: str) -> int | None:
        for index, character in enumerate(piece):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


def joined(deltas: list[JsonObject]) -> JsonObject:
    """The message that a client would rebuild from these deltas."""
    content = "".join(delta.get("content", "") for delta in deltas)
    calls: list[JsonObject] = []
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        if "id" in piece:
            calls.append({key: value for key, value in piece.items() if key != "index"})
        else:
            calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
    if not calls:
        return {"role": "assistant", "content": content}
    return {"role": "assistant", "content": content or None, "tool_calls": calls}
