"""Generation token by token, for one answer or for `n` that share their prompt's pages."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom._engine.task import Sequence, Sequences
from inferloom._jobs.answer import Answer, Generation
from inferloom._jobs.chain import broken_logits, log_softmax, token_logprob
from inferloom._jobs.speculation import Lookup
from inferloom.arrays import Floats
from inferloom.backend import Readout
from inferloom.results import Chunk, Completion, TokenLogprob


@attrs.define(kw_only=True)
class _Strand:
    index: int
    answer: Answer
    lookup: Lookup | None
    forced: deque[int] = attrs.field(factory=deque)


class Sampling(Generation):
    def __init__(
        self,
        options: Mapping[str, Any],
        prompt: list[int],
        source: list[int],
        answers: list[Answer],
    ):
        super().__init__(options, prompt, source)
        self._unstarted = [
            _Strand(
                index=index,
                answer=answer,
                lookup=Lookup(source + prompt) if options["speculate"] else None,
            )
            for index, answer in enumerate(answers)
        ]
        self._strands: dict[Sequence, _Strand] = {}
        self._completions: dict[int, Completion] = {}
        if answers[0].chain.takes_argmax and answers[0].logprobs is None:
            self.first.readout = Readout.ARGMAX

    def advance(
        self, sequence: Sequence, position: int, row: Floats | int, pool: Sequences
    ) -> bool:
        if not self._unstarted:
            return self._step(sequence, position, row, pool)
        sequences = [sequence] + [pool.fork(sequence) for _ in self._unstarted[1:]]
        self._strands = dict(zip(sequences, self._unstarted, strict=True))
        self._unstarted = []
        for each in sequences:
            self._step(each, position, row if isinstance(row, int) else row.copy(), pool)
        return False

    def _step(self, sequence: Sequence, position: int, row: Floats | int, pool: Sequences) -> bool:
        strand = self._strands[sequence]
        answer = strand.answer
        if answer.max_tokens == 0:
            self._end(sequence, "", 0, pool)
            return False
        earlier = len(answer.tokens)
        token, logprob = self._choose(strand, row)
        text = answer.add(token, logprob)
        if answer.finish_reason is not None:
            self._end(sequence, text, earlier, pool)
            return False
        if self.on_chunk is not None:
            self.on_chunk(_chunk(strand, text, earlier, None))
        if strand.lookup is not None:
            strand.lookup.accept(token)
        following = position + 1
        if following < len(sequence.tokens) and sequence.tokens[following] == token:
            return True
        sequence.branch(following, [token, *self._expected(strand, pool)])
        return False

    def _choose(self, strand: _Strand, row: Floats | int) -> tuple[int, TokenLogprob | None]:
        if isinstance(row, int):
            if row < 0:
                raise broken_logits()
            return row, None
        chain = strand.answer.chain
        logprobs = None if strand.answer.logprobs is None else log_softmax(row)
        forced = _forced(strand)
        token = forced.popleft() if forced else chain.choose(row)
        return token, None if logprobs is None else token_logprob(logprobs, token, self._top_count)

    def _expected(self, strand: _Strand, pool: Sequences) -> list[int]:
        """The tokens that are known or guessed to come next, to run in the same step."""
        room = strand.answer.max_tokens - len(strand.answer.tokens) - 1
        if forced := _forced(strand):
            return list(forced)[:room]
        return [] if strand.lookup is None else strand.lookup.guess(room, len(pool.running))

    def _end(self, sequence: Sequence, text: str, earlier: int, pool: Sequences) -> None:
        strand = self._strands.pop(sequence)
        pool.finish(sequence)
        completion = self._completions[strand.index] = self.completion(strand.answer)
        if self.on_chunk is not None:
            self.on_chunk(_chunk(strand, text, earlier, completion))
        if not self._strands:
            self.complete_with([self._completions[index] for index in sorted(self._completions)])


def _forced(strand: _Strand) -> deque[int]:
    if not strand.forced:
        strand.forced.extend(strand.answer.chain.forced_tokens())
    return strand.forced


def _chunk(strand: _Strand, text: str, earlier: int, completion: Completion | None) -> Chunk:
    answer = strand.answer
    return Chunk(
        text=text,
        tokens=answer.tokens[earlier:],
        logprobs=None if answer.logprobs is None else answer.logprobs[earlier:],
        index=strand.index,
        completion=completion,
    )
