"""Scores documents against a query with a cross-encoder."""

from collections.abc import Iterable

from inferloom._engine import waiting
from inferloom._engine.task import Task, Work
from inferloom._graph.planning import RELEVANCE
from inferloom._jobs.setup import Setup, is_one_input
from inferloom._jobs.single_pass import TOO_LONG, SinglePass
from inferloom.errors import InvalidInput
from inferloom.results import Ranked
from inferloom.tokenizer import refuse_far_too_long


def relevance_tasks(
    setup: Setup, query: str, documents: Iterable[str], truncate: bool
) -> list[Task[float]]:
    setup.require("rerank")
    if is_one_input(documents):
        raise InvalidInput(f"documents must be a list of strings, not {documents!r:.80}.")
    first = _encode(setup, query, truncate)
    return waiting.prepare_all(
        lambda document: _pair_task(setup, first, _encode(setup, document, truncate), truncate),
        documents,
    )


def ranking(tasks: list[Task[float]]) -> list[Ranked]:
    """The results of finished tasks, best first."""
    entries = (
        Ranked(index=index, score=task.outcome(), prompt_tokens=len(task.work.tokens))
        for index, task in enumerate(tasks)
    )
    return sorted(entries, key=lambda entry: -entry.score)


def _encode(setup: Setup, text: str, truncate: bool) -> list[int]:
    if not isinstance(text, str):
        raise InvalidInput("A query and its documents are strings.")
    if not truncate:
        refuse_far_too_long(setup.tokenizer, text, setup.info.context)
    return setup.tokenizer.encode(text, add_special=False)


def _pair_task(setup: Setup, first: list[int], second: list[int], truncate: bool) -> Task[float]:
    tokenizer = setup.tokenizer
    if truncate:
        # As transformers does it: the longer text loses tokens until the two are level.
        room = max(0, setup.info.context - len(tokenizer.encode_pair([], [])[0]))
        share = room // 2 if len(first) <= len(second) else room - room // 2
        first = first[: max(share, room - len(second))]
        second = second[: room - len(first)]
    tokens, second_segment = tokenizer.encode_pair(first, second)
    setup.check_fits(len(tokens), TOO_LONG)
    work = Work(
        routine=RELEVANCE,
        tokens=setup.prompt_tokens(tokens),
        wanted_from=0,
        wanted_to=1,
        second_segment=second_segment,
    )
    return SinglePass(work, lambda rows: float(rows[0, 0]))
