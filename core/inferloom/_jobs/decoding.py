"""Generation token by token, for one answer or for `n` that share their prompt's pages."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from inferloom._engine.drafting import guess_limit
from inferloom._engine.task import FIRST_BRANCH, Change, Continue, Finish, Fork, Guess, Output, Work
from inferloom._jobs.answer import Answer
from inferloom._jobs.generation import GenerationTask, Row
from inferloom._jobs.logprobs import broken_logits, log_softmax, token_logprob
from inferloom.drafts import Text
from inferloom.results import TokenLogprob


@attrs.define(kw_only=True)
class _Branch:
    index: int
    answer: Answer

    text: Text | None
    """What the drafter sees, if the request speculates."""

    forced: deque[int] = attrs.field(factory=deque)
    """Tokens that a sampler dictates."""

    drafted: deque[int] = attrs.field(factory=deque)
    """Forced or guessed tokens that are in the sequence already, but have yet to be chosen."""


class Decoding(GenerationTask):
    def __init__(self, work: Work, options: Mapping[str, Any], answers: list[Answer]):
        super().__init__(work, options)
        self._branches = [
            _Branch(index=index, answer=answer, text=_text(work) if options["speculate"] else None)
            for index, answer in enumerate(answers)
        ]

    def choose_tokens(self, output: Output, position: int, rows: list[Row]) -> Iterable[Change]:
        if position >= len(self.work.tokens):
            return self._advance(self._branches[output.branch], position, rows, output.running)
        # The prompt's last row starts every answer. Samplers overwrite it, so each gets a copy.
        (row,) = rows
        changes: list[Change] = [Fork(FIRST_BRANCH, each.index) for each in self._branches[1:]]
        for branch in self._branches:
            own = copy.deepcopy(row)
            changes += self._advance(branch, position, [own], output.running)
        return changes

    def _advance(
        self, branch: _Branch, position: int, rows: list[Row], running: int
    ) -> list[Change]:
        """Choose a token from each row, up to the first that differs from the draft."""
        for following, row in enumerate(rows, position + 1):
            token = self._next_token(branch, row)
            if token is None:
                return [Finish(branch.index)]
            if not branch.drafted or branch.drafted.popleft() != token:
                return [_go_on(branch, following, token, running)]
        return []

    def _next_token(self, branch: _Branch, row: Row) -> int | None:
        """Add a token to the answer and stream it. None means that the answer is over."""
        answer = branch.answer
        token = None
        if answer.max_tokens > 0:
            token, logprob = self._choose(branch, row)
            answer.add(token, logprob)
        completion = None
        if token is None or answer.finish_reason is not None:
            token, completion = None, self._complete_answer(branch.index, answer)
        elif branch.text is not None:
            branch.text.tokens.append(token)
        if self.on_chunk is not None:
            self.on_chunk(answer.next_chunk(branch.index, completion))
        return token

    def _choose(self, branch: _Branch, row: Row) -> tuple[int, TokenLogprob | None]:
        if isinstance(row, int):
            if row < 0:
                raise broken_logits()
            forced = branch.answer.budget and _forced(branch)
            return forced.popleft() if forced else row, None
        chain = branch.answer.chain
        logprobs = None
        if branch.answer.logprobs is not None:
            assert isinstance(row, np.ndarray)
            logprobs = log_softmax(row)
        forced = _forced(branch)
        token = forced.popleft() if forced else chain.choose(row)
        return token, None if logprobs is None else token_logprob(logprobs, token, self._top_count)


def _text(work: Work) -> Text:
    return Text(
        tokens=list(work.tokens),
        prompt_length=len(work.tokens),
        encoder_input=work.encoder_input,
        reuse_prefix=work.reuse_prefix,
    )


def _go_on(branch: _Branch, position: int, token: int, running: int) -> Change:
    """With the tokens that are known or guessed to come next, to run in the same step."""
    room = branch.answer.max_tokens - len(branch.answer.tokens) - 1
    branch.drafted.clear()
    if forced := _forced(branch):
        branch.drafted.extend(list(forced)[:room])
    if not branch.drafted and branch.text and (limit := guess_limit(room, running)) > 0:
        return Guess(branch.index, branch.text, limit, branch.drafted)
    return Continue(branch.index, position, [token, *branch.drafted])


def _forced(branch: _Branch) -> deque[int]:
    if not branch.forced:
        branch.forced.extend(branch.answer.forced_tokens())
    return branch.forced
