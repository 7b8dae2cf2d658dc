"""Scores documents against a query with a cross-encoder."""

import functools
from collections.abc import Callable, Iterable

from inferloom._engine import waiting
from inferloom._engine.task import Task, Work
from inferloom._graph.planning import RELEVANCE
from inferloom._jobs.setup import Setup, is_one_input
from inferloom._jobs.single_pass import TOO_LONG, SinglePass
from inferloom.errors import InvalidInput
from inferloom.results import Ranked

_Starts = Callable[[int], list[int]]
"""Gives the first so many ids of a text."""


def relevance_tasks(
    setup: Setup, query: str, documents: Iterable[str], truncate: bool
) -> list[Task[float]]:
    setup.require("rerank")
    if is_one_input(documents):
        raise InvalidInput(f"documents must be a list of strings, not {documents!r:.80}.")
    if truncate:
        query_start = _starts_of(setup, query)
        room = max(0, setup.info.context - len(setup.tokenizer.encode_pair([], [])[0]))
        query_start(room)  # a bad query is no document's fault
        return waiting.prepare_all(
            lambda text: _pair_task(setup, *_truncated(query_start, _starts_of(setup, text), room)),
            documents,
        )
    first = _encode(setup, query)
    return waiting.prepare_all(
        lambda text: _pair_task(setup, first, _encode(setup, text)), documents
    )


def ranking(tasks: list[Task[float]]) -> list[Ranked]:
    """The results of finished tasks, best first."""
    entries = (
        Ranked(index=index, score=task.outcome(), prompt_tokens=len(task.work.tokens))
        for index, task in enumerate(tasks)
    )
    return sorted(entries, key=lambda entry: -entry.score)


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput("A query and its documents are strings.")
    return text


def _encode(setup: Setup, text: str) -> list[int]:
    setup.refuse_far_too_long(_checked(text))
    return setup.tokenizer.encode(text, add_special=False)


def _starts_of(setup: Setup, text: str) -> _Starts:
    encode = functools.partial(setup.tokenizer.encode_start, _checked(text), add_special=False)
    return functools.cache(encode)


def _truncated(query: _Starts, document: _Starts, room: int) -> tuple[list[int], list[int]]:
    """As transformers does it: the longer text loses tokens until the two are level."""
    count = room
    # An odd token goes to the longer text, so then the shorter one has to be read to its end.
    while room % 2 and len(query(count)) == len(document(count)) == count:
        count *= 4
    first, second = query(count), document(count)
    share = room // 2 if len(first) <= len(second) else room - room // 2
    first = first[: max(share, room - len(second))]
    return first, second[: room - len(first)]


def _pair_task(setup: Setup, first: list[int], second: list[int]) -> Task[float]:
    tokens, second_segment = setup.tokenizer.encode_pair(first, second)
    setup.check_fits(len(tokens), TOO_LONG)
    work = Work(
        routine=RELEVANCE,
        tokens=setup.prompt_tokens(tokens),
        wanted_from=0,
        wanted_to=1,
        second_segment=second_segment,
    )
    return SinglePass(work, lambda rows: float(rows[0, 0]))
