"""Scores documents against a query, with a cross-encoder or with a decoder that is asked."""

from collections.abc import Callable, Iterable
from typing import Any

from inferloom._engine import waiting
from inferloom._engine.task import Task, Work
from inferloom._graph.planning import DECODER, RELEVANCE
from inferloom._jobs.classifying import HEAD_OPTIONS, head_work, label_scores, sigmoid
from inferloom._jobs.pairs import JoinedPairs, PromptedPairs
from inferloom._jobs.setup import Setup, is_one_input
from inferloom._jobs.single_pass import SinglePass
from inferloom._options.option import Option, resolve
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput, ModelFileError
from inferloom.results import Ranked

_OPTIONS = HEAD_OPTIONS | {
    "prompt": Option(name="prompt", type=str, help="What a relevant document is to do.")
}


class Reranking:
    """The tasks of one query."""

    def __init__(self, setup: Setup, query: str, documents: Iterable[str], **given: Any):
        setup.require("rerank")
        if is_one_input(documents):
            raise InvalidInput(f"documents must be a list of strings, not {documents!r:.80}.")
        options = resolve(_OPTIONS, given)
        self._setup, self._adapter = setup, setup.adapter(options["adapter"])
        self._pairs = _pairs(setup, query, options["prompt"], options["truncate"])
        self._score = _scorer(setup)
        self.tasks = waiting.prepare_all(self._task, documents)

    @property
    def rounds(self) -> list[list[Task[float]]]:
        """A decoder's first pair runs alone, and leaves the query in the cache for the others."""
        shares_query = len(self.tasks) > 1 and self.tasks[0].work.reuse_prefix
        return [self.tasks[:1], self.tasks[1:]] if shares_query else [self.tasks]

    def ranking(self) -> list[Ranked]:
        """The results of the finished tasks, best first."""
        entries = (
            Ranked(index=index, score=task.outcome(), prompt_tokens=len(tokens), tokens=tokens)
            for index, task in enumerate(self.tasks)
            for tokens in [task.work.encoder_input or task.work.tokens]
        )
        return sorted(entries, key=lambda entry: -entry.score)

    def _task(self, document: str) -> Task[float]:
        tokens, second_segment = self._pairs.tokens(document)
        if RELEVANCE in self._setup.routines:
            work = Work(
                routine=RELEVANCE,
                tokens=tokens,
                wanted_from=0,
                wanted_to=1,
                second_segment=second_segment,
            )
        elif self._setup.classifier is not None:
            work = head_work(self._setup, tokens, second_segment)
        else:
            last = len(tokens) - 1
            work = Work(routine=DECODER, tokens=tokens, wanted_from=last, reuse_prefix=True)
        return SinglePass(self._adapter.on(work), self._score)


def _pairs(
    setup: Setup, query: str, instruction: str | None, truncate: bool
) -> JoinedPairs | PromptedPairs:
    prompt = setup.pair_prompt
    if instruction is not None and not (prompt and "{instruction}" in prompt.template):
        raise InvalidInput("This reranker takes no prompt=. Put the text before the query.")
    if prompt is None:
        return JoinedPairs(setup, query, truncate=truncate)
    instruction = prompt.instruction if instruction is None else instruction
    return PromptedPairs(setup, prompt, query, instruction, truncate=truncate)


def _scorer(setup: Setup) -> Callable[[Floats], float]:
    if RELEVANCE in setup.routines:
        return lambda rows: float(rows[0, 0])
    if head := setup.classifier:
        return lambda rows: float(label_scores(head, rows)[0, 0])
    assert setup.pair_prompt is not None
    yes, *no = (_answer_token(setup, answer) for answer in setup.pair_prompt.answers)
    return lambda rows: float(sigmoid(rows[0, yes] - rows[0, no].sum()))


def _answer_token(setup: Setup, answer: str | int) -> int:
    ids = setup.tokenizer.encode_continuation(answer) if isinstance(answer, str) else [answer]
    if len(ids) != 1:
        raise ModelFileError(f"{setup.info.source} reranks by {answer!r}, which is not one token.")
    return setup.ids(ids)[0]
