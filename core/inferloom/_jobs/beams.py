"""Beam search, scored and stopped as in transformers. Beams share their common pages."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from inferloom._engine.task import Sequence, Sequences
from inferloom._jobs.answer import Answer, Generation
from inferloom._jobs.chain import log_softmax, no_token_left, token_logprob
from inferloom.arrays import Floats
from inferloom.results import Chunk
from inferloom.sampling import largest


class _Beam(NamedTuple):
    answer: Answer
    score: float


class _Candidate(NamedTuple):
    score: float
    parent: Sequence
    token: int
    logprobs: Floats | None
    """The parent's whole row, if they are to be reported."""


class BeamSearch(Generation):
    def __init__(
        self, options: Mapping[str, Any], prompt: list[int], source: list[int], answer: Answer
    ):
        super().__init__(options, prompt, source)
        self._width: int = options["beams"]
        # Enough that a full set of beams goes on even if every end token is among the best.
        self._candidate_count = self._width * max(2, 1 + len(answer.end_tokens))
        self._max_tokens = answer.max_tokens
        self._length = 0
        self._live = {self.first: _Beam(answer=answer, score=0.0)}
        self._reported: dict[Sequence, list[_Candidate]] = {}
        self._finished: list[_Beam] = []

    def advance(
        self, sequence: Sequence, position: int, row: Floats | int, pool: Sequences
    ) -> bool:
        assert not isinstance(row, int)
        self._reported[sequence] = self._candidates(sequence, row)
        if len(self._reported) == len(self._live):
            self._length += 1
            survivors = self._select()
            if survivors and self._may_improve(survivors[0][0].score):
                self._go_on(survivors, pool)
            else:
                self._end(pool)
        return False

    def _candidates(self, sequence: Sequence, row: Floats) -> list[_Candidate]:
        beam = self._live[sequence]
        logprobs = log_softmax(row)
        reported = None if beam.answer.logprobs is None else logprobs.copy()
        logits = beam.answer.chain.filter(logprobs)
        best = largest(logits.values, self._candidate_count)
        return [
            _Candidate(beam.score + value, sequence, logits.token_at(index), reported)
            for index, value in zip(best.tolist(), logits.values[best].tolist(), strict=True)
            if value > -np.inf
        ]

    def _select(self) -> list[tuple[_Candidate, Answer]]:
        candidates = [candidate for parent in self._live for candidate in self._reported[parent]]
        candidates.sort(key=lambda candidate: -candidate.score)
        self._reported = {}
        survivors: list[tuple[_Candidate, Answer]] = []
        for rank, candidate in enumerate(candidates[: self._candidate_count]):
            if len(survivors) == self._width:
                break
            answer = self._live[candidate.parent].answer.fork()
            token, row = candidate.token, candidate.logprobs
            answer.add(token, None if row is None else token_logprob(row, token, self._top_count))
            if answer.finish_reason is None:
                survivors.append((candidate, answer))
            elif rank < self._width:
                score = self._normalized(candidate.score, self._length)
                self._finished.append(_Beam(answer=answer, score=score))
        self._finished.sort(key=lambda beam: -beam.score)
        del self._finished[self._width :]
        return survivors

    def _may_improve(self, best_live_score: float) -> bool:
        if len(self._finished) < self._width:
            return True
        stopping = self._options["early_stopping"]
        if stopping is True:
            return False
        to_the_end = stopping == "never" and self._options["length_penalty"] > 0
        length = self._max_tokens if to_the_end else self._length
        return self._normalized(best_live_score, length) > self._finished[-1].score

    def _normalized(self, score: float, length: int) -> float:
        return float(score / length ** self._options["length_penalty"])

    def _go_on(self, survivors: list[tuple[_Candidate, Answer]], pool: Sequences) -> None:
        childless = dict.fromkeys(self._live)
        self._live = {}
        for candidate, answer in survivors:
            if candidate.parent in childless:
                del childless[candidate.parent]
                sequence = candidate.parent
            else:
                sequence = pool.fork(candidate.parent)
            sequence.branch(self._prompt_length + self._length - 1, [candidate.token])
            self._live[sequence] = _Beam(answer=answer, score=candidate.score)
        for sequence in childless:
            pool.finish(sequence)

    def _end(self, pool: Sequences) -> None:
        for sequence in self._live:
            pool.finish(sequence)
        self._live = {}
        if not self._finished:
            raise no_token_left()
        completions = [self.completion(beam.answer, beam.score) for beam in self._finished]
        if self.on_chunk is not None:
            # No text is certain before the end, so a stream gets each answer in one piece.
            for index, done in enumerate(completions[: self._options["n"] or 1]):
                self.on_chunk(
                    Chunk(
                        text=done.text,
                        tokens=done.tokens,
                        logprobs=done.logprobs,
                        index=index,
                        completion=done,
                    )
                )
        self.complete_with(completions[: self._options["n"]])
