"""Recasts the roles of a conversation where its template would refuse or drop a message."""

import itertools
import operator
from collections.abc import Callable, Iterator

from inferloom.chat import _own_text as own_text
from inferloom.chat._abilities import Abilities, Message


def with_known_roles(messages: list[Message], can: Abilities) -> list[Message]:
    roles = set(map(operator.itemgetter("role"), messages))
    if "developer" in roles and not can.shows_developer:
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
    if not roles.isdisjoint(("system", "developer")):
        messages = _with_system_placed(messages, can)
    if any(map(_is_empty_answer, messages[:-1])) and not can.takes_empty_answer:
        messages = [*itertools.filterfalse(_is_empty_answer, messages[:-1]), messages[-1]]
    if (
        any(_is_repeat(*pair) for pair in itertools.pairwise(messages))
        and not can.takes_repeated_roles
    ):
        messages = list(_merged(messages, _is_repeat))
    if (
        any(_interrupts(*pair) for pair in itertools.pairwise(messages))
        and not can.takes_user_after_result
    ):
        messages = list(_merged(messages, _interrupts))
    return messages


def _with_system_placed(messages: list[Message], can: Abilities) -> list[Message]:
    """A later system message stays in its place, so that the prompt before it stays the same."""
    if any(each["role"] == "system" for each in messages[1:]) and not can.shows_later_system:
        messages = list(_merged(messages, lambda a, b: a["role"] == b["role"] == "system"))
        first_recast = 1
    else:
        first_recast = len(messages)
    if messages[0]["role"] == "system" and not can.shows_system(messages[-1]["role"]):
        first_recast = 0
    recast = {id(each) for each in messages[first_recast:] if each["role"] == "system"}
    for message in messages:
        if id(message) in recast:
            message["role"] = "user"
    return list(_merged(messages, lambda a, b: id(a) in recast and b["role"] == "user"))


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _is_repeat(before: Message, after: Message) -> bool:
    """Two messages of the user, or two answers, which Gemma 2's and Mistral's templates refuse."""
    return (
        before["role"] == after["role"] != "tool"
        and "tool_calls" not in before
        and "tool_calls" not in after
        and isinstance(before["content"], str)
        and isinstance(after["content"], str)
    )


def _interrupts(before: Message, after: Message) -> bool:
    return (before["role"], after["role"]) == ("tool", "user")


def _merged(
    messages: list[Message], belong: Callable[[Message, Message], bool]
) -> Iterator[Message]:
    """Join each run in which every message belongs to the one before it."""
    start = 0
    for stop in range(1, len(messages) + 1):
        if stop == len(messages) or not belong(messages[stop - 1], messages[stop]):
            first, *others = messages[start:stop]
            texts = [part for each in others for part in ("\n\n", each["content"])]
            yield (
                first | {"content": own_text.join([first["content"], *texts])} if others else first
            )
            start = stop
