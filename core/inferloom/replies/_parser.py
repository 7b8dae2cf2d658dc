"""Splits a reply into its thought, its content and its calls, as its text comes."""

import copy
import functools
import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Self, TypeAlias

import attrs

from inferloom.replies._arguments import ArgumentList, arguments_reader
from inferloom.replies._layouts import GAP, WAIT, Match, Undecided, find_end, layout_parts, match
from inferloom.replies._literals import LiteralReader
from inferloom.replies._reply import Reply
from inferloom.results import CallDelta, ToolCall

Step: TypeAlias = Callable[["ReplyParser"], bool]
"""Reads some of the pending text. It returns whether the parser has moved on to another part."""

_log = logging.getLogger("inferloom.chat")


class ReplyParser:
    """`reasoning`, `content`, `deltas` and `calls` only ever grow."""

    def __init__(self, reply: Reply, *, inline: bool = False, apart: bool = True):
        """With `inline`, the content keeps the thought, its markers and the whitespace around."""
        self.reasoning = self.content = ""
        self.deltas: list[CallDelta] = []
        self.calls: list[ToolCall] = []
        self.pending = ""
        """The text that may yet turn out to be a marker."""

        self._reply, self._form = reply, reply.format
        self._inline, self._apart = inline, apart
        self._tools = {tool.name: tool for tool in reply.tools}
        self._names = sorted(self._tools, key=len, reverse=True)
        heads = [each.partition("$ARGUMENTS")[0] for each in self._form.calls if reply.tools]
        self._later_heads = [layout_parts(head) for head in heads]
        self._heads = [
            layout_parts((opening + head).lstrip())
            for opening in self._form.openings
            for head in heads
        ]
        tails = (each.partition("$ARGUMENTS")[2] for each in self._form.calls)
        self._naming_tails = [layout_parts(each) for each in tails if "$NAME" in each]
        self._may_think = reply.may_think
        self._is_last = self._follows_thought = False
        self._wrapper_ending = self._whitespace = self._arguments_text = ""
        self._arguments: LiteralReader | ArgumentList | None = None
        self._call: CallDelta | None = None
        self._step: Step = _STARTS[reply.start]

    @property
    def is_thinking(self) -> bool:
        return self._step is ReplyParser._thought

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.deltas, twin.calls = list(self.deltas), list(self.calls)
        twin._arguments = copy.copy(self._arguments)
        return twin

    def feed(self, text: str) -> None:
        self.pending += text
        while self._step(self):
            pass

    def finish(self) -> None:
        """No more text comes, so what was held back is no marker."""
        self._is_last = True
        self.feed("")

    def _take(self, count: int) -> str:
        taken, self.pending = self.pending[:count], self.pending[count:]
        return taken

    def _start(self) -> bool:
        """At the start of the reply, or after a thought or a wrapper."""
        if self._follows_thought:
            self._skip(len(self.pending) - len(self.pending.lstrip("\n")))
        found = [
            (match((GAP, *parts), self.pending, 0, self._names), then)
            for parts, then in self._openings()
        ]
        for opening, then in found:
            if isinstance(opening, Match):
                then(opening)
                return True
        if not self._is_last and (not self.pending or any(each is WAIT for each, _ in found)):
            return False
        self._step = ReplyParser._content
        return True

    def _openings(self) -> Iterator[tuple[tuple[str, ...], Callable[[Match], None]]]:
        form = self._form
        if self._may_think:
            yield layout_parts(form.thought[0]), self._open_thought
        for head in self._heads:
            yield head, self._open_first_call
        if form.always_wrapped or not (self._inline or self._reply.is_held):
            for opening, _, ending in (each.partition("$TEXT") for each in form.wrappers):
                yield layout_parts(opening), functools.partial(self._open_wrapper, ending)

    def _skip(self, count: int) -> None:
        """Pass over what surrounds a thought."""
        skipped = self._take(count)
        if self._inline:
            self.content += skipped

    def _open_thought(self, opening: Match) -> None:
        self._skip(opening.end)
        self._may_think = self._form.always_wrapped
        self._step = ReplyParser._thought

    def _open_wrapper(self, ending: str, opening: Match) -> None:
        self._take(opening.end)
        self._wrapper_ending, self._step = ending, ReplyParser._content

    def _open_first_call(self, head: Match) -> None:
        gap = len(self.pending) - len(self.pending.lstrip())
        self._skip(gap)
        self._open_call(Match(head.end - gap, head.word))

    def _thought(self) -> bool:
        closer = self._form.thought[1]
        end, is_closed = find_end(self.pending, closer)
        text = self.pending if self._is_last and not is_closed else self.pending[:end]
        self._skip(len(text))
        if self._apart:
            held = self._whitespace + text if self.reasoning else text.lstrip("\n")
            released = held.rstrip("\n")
            self.reasoning += released
            self._whitespace = held[len(released) :]
        if is_closed:
            self._skip(len(closer))
            self._may_think = self._form.always_wrapped
            self._whitespace, self._follows_thought = "", True
            self._step = ReplyParser._start
        return is_closed

    def _content(self) -> bool:
        reply, ending = self._reply, self._wrapper_ending
        may_call = self._heads and not (
            reply.is_held or self._form.only_at_start or self._form.always_wrapped
        )
        if not (may_call or ending):
            self.content += self._take(len(self.pending))
            return False
        end, is_closed = find_end(self.pending, ending) if ending else (len(self.pending), False)
        start, head = self._find_call(self._heads, end) if may_call else (end, None)
        if self._is_last and not is_closed and not isinstance(head, Match):
            start = start if self._is_cut_call(start) else len(self.pending)
        held = self._whitespace + self._take(start)
        is_kept = self._inline or not may_call or (self._is_last and not self.pending)
        released = held if is_kept else held.rstrip()
        self.content += released
        self._whitespace = held[len(released) :]
        if isinstance(head, Match):
            self._open_call(Match(head.end - start, head.word))
            return True
        if is_closed and head is None:
            self._take(len(ending))
            self._wrapper_ending, self._step = "", ReplyParser._start
            return True
        return False

    def _is_cut_call(self, start: int) -> bool:
        """Whether the text ends in a call's head, past the point where it could be prose."""
        rest = self.pending[start:]
        return any(re.match(rf"{re.escape(head[0])}\s*\S", rest) for head in self._heads)

    def _find_call(
        self, heads: list[tuple[str, ...]], stop: int
    ) -> tuple[int, Match | Undecided | None]:
        """The first place before `stop` where a call starts or may yet start."""
        text = self.pending
        firsts = {head[0][0] for head in heads}
        is_open = any(head[0] in ("$NAME", GAP) for head in heads)
        for at in range(stop) if is_open or not firsts.isdisjoint(text) else ():
            if is_open or text[at] in firsts:
                found = [match(head, text, at, self._names) for head in heads]
                if any(found):
                    return at, next((each for each in found if isinstance(each, Match)), WAIT)
        return stop, None

    def _open_call(self, head: Match) -> None:
        """A head without a name leaves that to the text after the arguments."""
        self._take(head.end)
        self._call = self._announce(head.word) if head.word else None
        self._arguments = arguments_reader(self._form, self._tools.get(head.word))
        self._arguments_text, self._step = "", ReplyParser._call_arguments

    def _announce(self, name: str) -> CallDelta:
        self.deltas.append(
            CallDelta(index=self.deltas[-1].index + 1 if self.deltas else 0, name=name)
        )
        return self.deltas[-1]

    def _call_arguments(self) -> bool:
        call, reader = self._call, self._arguments
        assert reader
        piece, self.pending = reader.read(self.pending)
        self._arguments_text += piece
        if call and piece:
            self.deltas.append(attrs.evolve(call, arguments=piece))
        if call and reader.is_done:
            self._close_call(call)
        elif reader.is_done:
            self._step = ReplyParser._late_name
        return reader.is_done

    def _late_name(self) -> bool:
        found = [match(tail, self.pending, 0, self._names) for tail in self._naming_tails]
        if tail := next((each for each in found if isinstance(each, Match)), None):
            self._take(tail.end)
            call = self._announce(tail.word)
            self.deltas.append(attrs.evolve(call, arguments=self._arguments_text))
            self._close_call(call)
        elif WAIT not in found:  # where the caller's own grammar holds the text
            _log.warning("A call is left out: it names none of the tools.")
            self._step = ReplyParser._after_call
        return self._step is not ReplyParser._late_name

    def _close_call(self, call: CallDelta) -> None:
        self._step = ReplyParser._after_call
        try:
            arguments = json.loads(self._arguments_text)
        except (ValueError, RecursionError):
            arguments = None
        if isinstance(arguments, dict):
            self.calls.append(ToolCall(name=call.name, arguments=arguments, id=call.id))
        else:  # where the caller's own grammar holds the text
            _log.warning("A call of %.80r is left out: its arguments are no object.", call.name)

    def _after_call(self) -> bool:
        """Only the layout's own text follows a call, until the next one."""
        start, head = self._find_call(self._later_heads, len(self.pending))
        if isinstance(head, Match):
            self._open_call(head)
            return True
        self._take(start)
        return False


_STARTS: dict[str, Step] = {
    "start": ReplyParser._start,
    "thought": ReplyParser._thought,
    "content": ReplyParser._content,
}
