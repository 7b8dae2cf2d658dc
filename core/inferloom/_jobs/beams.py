"""Beam search, scored and stopped as in transformers. Beams share their common pages."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferloom._engine.task import FIRST_BRANCH, Change, Continue, Finish, Fork, Output, Work
from inferloom._jobs.answer import Answer
from inferloom._jobs.generation import GenerationTask, Row
from inferloom._jobs.logprobs import log_softmax, token_logprob
from inferloom._jobs.sampler_chain import no_token_left
from inferloom._options.makers import DecoderRules
from inferloom.arrays import Floats
from inferloom.sampling import largest


class _Beam(NamedTuple):
    answer: Answer
    score: float


class _Candidates(NamedTuple):
    """One beam's best continuations."""

    scores: NDArray[np.float64]
    tokens: NDArray[np.intp]
    logprobs: Floats | None
    """The beam's whole row, if they are to be reported."""


class _Candidate(NamedTuple):
    score: float
    parent: int
    token: int
    logprobs: Floats | None


class BeamSearch(GenerationTask):
    """The last `forced` tokens of the prompt count towards each beam's length."""

    def __init__(
        self,
        work: Work,
        options: Mapping[str, Any],
        answer: Answer,
        rules: DecoderRules,
        forced: int,
    ):
        super().__init__(work, options)
        self._rules = rules
        self._width: int = options["beams"]
        # Enough that a full set of beams goes on even if every end token is among the best.
        self._candidate_count = self._width * max(2, 1 + len(answer.end_tokens))
        self._max_length = forced + answer.max_tokens + rules.ends_at_limit
        self._length = forced
        self._live = {FIRST_BRANCH: _Beam(answer=answer, score=0.0)}
        self._new_branches = itertools.count(FIRST_BRANCH + 1)
        self._reported: dict[int, _Candidates] = {}
        self._finished: list[_Beam] = []

    def choose_tokens(self, output: Output, position: int, rows: list[Row]) -> Iterable[Change]:
        (row,) = rows
        assert isinstance(row, np.ndarray)
        self._reported[output.branch] = self._candidates(output.branch, row)
        if len(self._reported) < len(self._live):
            return ()
        self._length += 1
        survivors = self._select()
        if survivors and self._may_improve(survivors[0][0].score):
            if survivors[0][1].finish_reason is None:
                return self._extend_beams(survivors, position + 1)
            for candidate, answer in survivors:  # an end token is forced, at no cost
                self._keep(answer, candidate.score, self._max_length)
        return self._end_search()

    def _candidates(self, branch: int, row: Floats) -> _Candidates:
        beam = self._live[branch]
        logprobs = log_softmax(row)
        reported = None if beam.answer.logprobs is None else logprobs.copy()
        logits = beam.answer.filter(logprobs)
        if self._rules.renormalizes and len(logits) and logits.values.max() > -np.inf:
            logits.values = log_softmax(logits.values)
        best = largest(logits.values, self._candidate_count)
        best = best[logits.values[best] > -np.inf]
        scores = beam.score + logits.values[best].astype(np.float64)
        is_narrowed = len(logits) < len(row)
        return _Candidates(scores, logits.tokens[best] if is_narrowed else best, reported)

    def _best_of_all_beams(self) -> Iterator[_Candidate]:
        """In arrays, since there are as many candidates as the square of the width."""
        branches = list(self._live)
        reports = [self._reported.pop(branch) for branch in branches]
        scores = np.concatenate([report.scores for report in reports])
        tokens = np.concatenate([report.tokens for report in reports])
        parents = np.repeat(np.arange(len(reports)), [len(report.scores) for report in reports])
        for index in largest(scores, self._candidate_count).tolist():
            parent = parents[index]
            score, token = float(scores[index]), int(tokens[index])
            yield _Candidate(score, branches[parent], token, reports[parent].logprobs)

    def _select(self) -> list[tuple[_Candidate, Answer]]:
        survivors: list[tuple[_Candidate, Answer]] = []
        for rank, candidate in enumerate(self._best_of_all_beams()):
            if len(survivors) == self._width:
                break
            answer = self._live[candidate.parent].answer.fork()
            token, row = candidate.token, candidate.logprobs
            answer.add(token, None if row is None else token_logprob(row, token, self._top_count))
            awaits_end = answer.finish_reason == "length" and self._rules.ends_at_limit
            if answer.finish_reason is None or awaits_end:
                survivors.append((candidate, answer))
            elif rank < self._width:
                self._keep(answer, candidate.score, self._length)
        return survivors

    def _keep(self, answer: Answer, score: float, length: int) -> None:
        self._finished.append(_Beam(answer=answer, score=self._normalized(score, length)))
        self._finished.sort(key=lambda beam: -beam.score)
        del self._finished[self._width :]

    def _may_improve(self, best_live_score: float) -> bool:
        if len(self._finished) < self._width:
            return True
        stopping = self._options["early_stopping"]
        if stopping is True:
            return False
        to_the_end = stopping == "never" and self._options["length_penalty"] > 0
        length = self._max_length if to_the_end else self._length
        return self._normalized(best_live_score, length) > self._finished[-1].score

    def _normalized(self, score: float, length: int) -> float:
        return float(score / length ** self._options["length_penalty"])

    def _extend_beams(self, survivors: list[tuple[_Candidate, Answer]], keep: int) -> list[Change]:
        """A beam's best child takes over its sequence, and further children get forks."""
        childless = dict.fromkeys(self._live)
        self._live = {}
        changes: list[Change] = []
        for candidate, answer in survivors:
            branch = candidate.parent
            if branch in childless:
                del childless[branch]
            else:
                branch = next(self._new_branches)
                changes.append(Fork(candidate.parent, branch))
            changes.append(Continue(branch, keep, [candidate.token]))
            self._live[branch] = _Beam(answer=answer, score=candidate.score)
        return changes + [Finish(branch) for branch in childless]

    def _end_search(self) -> list[Change]:
        if not self._finished:
            raise no_token_left()
        for index, beam in enumerate(self._finished[: self._options["n"]]):
            done = self._complete_answer(index, beam.answer, beam.score)
            # No text is certain before the end, so a stream gets each answer in one piece.
            if self.on_chunk is not None and index < self.answer_count:
                self.on_chunk(beam.answer.next_chunk(index, done))
        return [Finish(branch) for branch in self._live]
