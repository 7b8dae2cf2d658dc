"""Decides what runs next: continuous batching, chunked prefill and preemption."""

from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias

import attrs

from inferloom._engine.cache import PagedCache
from inferloom._engine.task import Sequence, Task
from inferloom._graph.planning import DECODER, ENCODER
from inferloom.backend import Readout

# A sequence with no more than this pending is decoding: one token, or one and its guesses.
_DECODING_TOKENS = 8

# Sequences that can share a step: the routine, and whether they are being scored. Scoring is kept
# apart so that its figures never depend on whether a neighbour needed whole logits.
Lane: TypeAlias = tuple[str, bool]


@attrs.frozen(kw_only=True)
class Limits:
    step_tokens: int
    output_rows: int
    """Vocabulary-wide rows in one step."""
    parallel: int


@attrs.define(kw_only=True)
class Step:
    routine: str
    pieces: list[tuple[Sequence, int]]
    """Each sequence, and how many of its tokens run."""
    copies: list[tuple[int, int]] = attrs.field(factory=list)


class Scheduler:
    def __init__(self, cache: PagedCache, limits: Limits):
        self.cache = cache
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.reused_tokens = 0
        self._limits = limits
        self._waiting: deque[Sequence] = deque()
        self._uncached: dict[str, deque[Sequence]] = {}
        self._last_turn: dict[Lane, int] = {}
        self._turn = 0

    @property
    def waiting_count(self) -> int:
        return len(self._waiting) + sum(map(len, list(self._uncached.values())))

    def add(self, sequence: Sequence) -> None:
        if sequence.routine == DECODER:
            self._waiting.append(sequence)
        else:
            self._uncached.setdefault(sequence.routine, deque()).append(sequence)

    def fork(self, sequence: Sequence) -> Sequence:
        child = attrs.evolve(sequence, tokens=list(sequence.tokens))
        self.cache.share(sequence, child)
        siblings = self.running if sequence.resident else self._waiting
        siblings.insert(siblings.index(sequence) + 1, child)
        return child

    def finish(self, sequence: Sequence) -> None:
        if sequence.routine != DECODER:
            self._uncached[sequence.routine].remove(sequence)
        elif sequence.resident:
            self.running.remove(sequence)
            self.cache.publish(sequence)
            self.cache.evict(sequence)
        else:
            self._waiting.remove(sequence)

    def drop_ended(self) -> None:
        """Forget the sequences of tasks that were cancelled or have failed."""
        for sequence in [s for s in self.running if s.task.future.done()]:
            self.finish(sequence)
        self._waiting = _unfinished(self._waiting)
        self._uncached = {name: _unfinished(queue) for name, queue in self._uncached.items()}

    def tasks(self) -> set[Task[Any]]:
        queues = [self.running, self._waiting, *self._uncached.values()]
        return {sequence.task for queue in queues for sequence in queue}

    def next_step(self) -> Step | None:
        while True:
            if self._waiting:
                self._admit()
            lanes = self._lanes()
            if not lanes:
                return None
            lane = min(lanes, key=lambda lane: self._last_turn.get(lane, 0))
            self._turn += 1
            self._last_turn[lane] = self._turn
            routine = lane[0]
            if routine != DECODER:
                return Step(routine=routine, pieces=self._whole_pieces(routine, lanes[lane]))
            if pieces := self._decoder_pieces(list(lanes[lane])):
                return Step(routine=routine, pieces=pieces, copies=self.cache.take_copies())

    def _lanes(self) -> dict[Lane, Iterable[Sequence]]:
        cached: dict[Lane, list[Sequence]] = {}
        for sequence in self.running:
            if sequence.ready:
                scored = sequence.readout is Readout.LOGPROBS
                lane = (ENCODER, False) if sequence.awaits_encoder else (DECODER, scored)
                cached.setdefault(lane, []).append(sequence)
        uncached = {(name, False): queue for name, queue in self._uncached.items() if queue}
        return {**cached, **uncached}

    def _admit(self) -> None:
        """Start waiting sequences in order, but only as the steps get room for their prompts.

        Waiting that long lets a prompt reuse what the ones just before it have computed.
        """
        backlog = sum(_backlog(sequence) for sequence in self.running if sequence.ready)
        while backlog < self._limits.step_tokens:
            sequence = next((sequence for sequence in self._waiting if sequence.ready), None)
            if sequence is None:
                return
            if backlog == 0:
                # Whatever is resident waits for its caller, or for this very sequence.
                while not self.cache.admit(sequence, spare=0):
                    self._preempt(self.running[-1])
            elif len(self.running) >= self._limits.parallel or not self.cache.admit(
                sequence, spare=len(self.running)
            ):
                return
            self._waiting.remove(sequence)
            self.running.append(sequence)
            if sequence.reused is None:
                sequence.reused = sequence.computed
                self.reused_tokens += sequence.computed
            backlog += _backlog(sequence)

    def _whole_pieces(self, routine: str, queue: Iterable[Sequence]) -> list[tuple[Sequence, int]]:
        pieces: list[tuple[Sequence, int]] = []
        budget = self._limits.step_tokens
        for sequence in queue:
            count = len(sequence.source if routine == ENCODER else sequence.tokens)
            if pieces and count > budget:
                break
            pieces.append((sequence, count))
            budget -= count
        return pieces

    def _decoder_pieces(self, ready: list[Sequence]) -> list[tuple[Sequence, int]]:
        ready.sort(key=lambda sequence: sequence.pending > _DECODING_TOKENS)
        budget, rows = self._limits.step_tokens, self._limits.output_rows
        # Streams wait for the whole step, so beside them a prompt gets only part of one.
        streaming = any(s.computed and s.pending <= _DECODING_TOKENS for s in ready)
        prompt_budget = max(1, budget // 4) if streaming else budget
        counts: dict[Sequence, int] = {}
        for sequence in ready:
            is_prompt = sequence.pending > _DECODING_TOKENS
            unwanted = sequence.wanted_from - sequence.computed
            room = min(budget, prompt_budget) if is_prompt else budget
            count = min(sequence.pending, room, unwanted + rows)
            if count > 0 and self._make_room(sequence, count, counts):
                counts[sequence] = count
                budget -= count
                prompt_budget -= count if is_prompt else 0
                rows -= max(0, count - unwanted)
        return list(counts.items())

    def _make_room(self, sequence: Sequence, count: int, scheduled: dict[Sequence, int]) -> bool:
        while sequence.resident and not self.cache.extend(sequence, count):
            self._preempt(next(s for s in reversed(self.running) if s not in scheduled))
        return sequence.resident

    def _preempt(self, sequence: Sequence) -> None:
        self.finish(sequence)
        self._waiting.appendleft(sequence)
        self.preemptions += 1


def _backlog(sequence: Sequence) -> int:
    return sequence.pending + (len(sequence.source) if sequence.awaits_encoder else 0)


def _unfinished(queue: Iterable[Sequence]) -> deque[Sequence]:
    return deque(sequence for sequence in queue if not sequence.task.future.done())
