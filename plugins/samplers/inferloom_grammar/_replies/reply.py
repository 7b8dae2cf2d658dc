"""Puts a reply together from its thought, its content and its calls."""

import re

from inferloom.replies import GAP, Reply, layout_parts
from inferloom_grammar._automaton import DEAD, Recognizer
from inferloom_grammar._expressions import (
    EMPTY,
    NOTHING,
    Expr,
    any_of,
    byte_range,
    characters,
    either,
    optional,
    repeat,
    sequence,
    text,
)
from inferloom_grammar._ranges import of_characters, union
from inferloom_grammar._replies.arguments import ArgumentWriter
from inferloom_grammar._replies.spelling import (
    ANY_TEXT,
    SMALL_GAP,
    SPACE,
    Spelling,
    not_containing,
    not_starting_with,
)

# A budget may close a thought in the middle of a character.
_ANY_BYTES = repeat(byte_range(0, 0xFE))
_LINE_ENDS = repeat(text("\n"), 0, 2)
_FIRST_MARKER = re.compile(r".*?[>\]]")


def reply_expression(reply: Reply, content: Expr | None) -> Expr:
    """`content` is the constraint that holds the answer, if there is one."""
    writer = _ReplyWriter(reply, content)
    if reply.start == "content":
        return writer.continued()
    answer, opener = writer.answer(), reply.format.thought[0]
    closer = writer.spelling.exactly(reply.format.thought[1])
    thought = not_containing(text(reply.format.thought[1]), _ANY_BYTES)
    after_opener = sequence(thought, closer, _LINE_ENDS, answer)
    if reply.start == "thought":
        return after_opener
    if not reply.may_think:
        return answer
    thinking = sequence(SMALL_GAP, writer.spelling.layout(opener), after_opener)
    # Otherwise a text could count as the answer here, and as a thought for the parser.
    must_think = content is not None and _may_start_with(content, opener.strip())
    return thinking if must_think else either(thinking, answer)


def _may_start_with(expr: Expr, start: str) -> bool:
    recognizer = Recognizer(expr)
    return recognizer.automaton.step(recognizer.start, start.encode()) != DEAD


class _ReplyWriter:
    def __init__(self, reply: Reply, content: Expr | None):
        self.spelling = Spelling(reply.markers)
        self._reply, self._form, self._content = reply, reply.format, content
        self._calls = self._write_calls() if reply.tools else NOTHING

    def answer(self) -> Expr:
        """All that follows the thought."""
        reply, form, calls = self._reply, self._form, sequence(SMALL_GAP, self._calls)
        if reply.must_call:
            return calls
        if form.always_wrapped:
            return self._wrapped(calls)
        if self._content is not None:
            return either(calls, self._content)
        content = self._free_text()
        if reply.may_think:
            opener = text(form.thought[0].strip())
            content = not_starting_with(content, sequence(repeat(SPACE), opener))
        if form.only_at_start:
            return either(calls, content)
        return sequence(content, optional(self._calls))

    def continued(self) -> Expr:
        if self._content is not None:
            return self._content
        if self._form.only_at_start or self._form.always_wrapped:
            return ANY_TEXT
        return sequence(self._free_text(), optional(self._calls))

    def _wrapped(self, calls: Expr) -> Expr:
        """A closed wrapper, such as gpt-oss's note to the user, may come before the last part."""
        closed, last = [], []
        for opening, _, ending in (each.partition("$TEXT") for each in self._form.wrappers):
            start = self.spelling.layout(opening)
            if not ending:
                last.append(sequence(start, self._content or ANY_TEXT))
            elif self._content is None:
                inside = not_containing(text(ending))
                closed.append(sequence(start, inside, self.spelling.exactly(ending)))
        return sequence(optional(any_of(closed)), either(calls, *last))

    def _free_text(self) -> Expr:
        """Text in which no call has unmistakably begun."""
        form = self._form
        heads = [
            (opening + call).partition("$ARGUMENTS")[0]
            for opening in form.openings
            for call in form.calls
        ]
        if form.only_at_start:
            names = {"$NAME": any_of(text(tool.name) for tool in self._reply.tools)}
            starts = any_of(self.spelling.layout(head.rstrip(), names) for head in heads)
            return not_starting_with(ANY_TEXT, sequence(repeat(SPACE), starts))
        return not_containing(any_of(map(self._beginning, dict.fromkeys(heads))))

    def _beginning(self, head: str) -> Expr:
        """A call's first marker and the next character, since prose may mention the marker."""
        lead = head.partition("$NAME")[0].lstrip()
        marker = found[0] if (found := _FIRST_MARKER.match(lead)) else lead
        rest = layout_parts(lead[len(marker) :])
        following = next((part[0] for part in rest if part != GAP), None)
        initials = "".join(tool.name[0] for tool in self._reply.tools)
        letters = union(
            [*of_characters(initials + "_"), (ord("A"), ord("Z")), (ord("a"), ord("z"))]
        )
        return sequence(
            self.spelling.layout(marker),
            SMALL_GAP if rest[:1] == (GAP,) else EMPTY,
            characters(letters) if following is None else text(following),
        )

    def _write_calls(self) -> Expr:
        form, layout = self._form, self.spelling.layout
        writer = ArgumentWriter(form, self.spelling)
        tools = [(text(tool.name), writer.arguments(tool)) for tool in self._reply.tools]
        call = any_of(self._call(layout_parts(each.lstrip()), tools) for each in form.calls)
        more = EMPTY
        if self._reply.parallel_calls and form.separator is not None:
            more = repeat(sequence(layout(form.separator), call))
        opening = any_of(layout(each.lstrip()) for each in form.openings)
        return sequence(opening, call, more, layout(form.closing))

    def _call(self, parts: tuple[str, ...], tools: list[tuple[Expr, Expr]]) -> Expr:
        name_at, arguments_at = parts.index("$NAME"), parts.index("$ARGUMENTS")
        first, second = sorted((name_at, arguments_at))
        pieces = (parts[:first], parts[first + 1 : second], parts[second + 1 :])
        lead, middle, tail = map(self.spelling.parts, pieces)
        pairs = tools if name_at < arguments_at else (pair[::-1] for pair in tools)
        return sequence(lead, any_of(sequence(a, middle, b) for a, b in pairs), tail)
