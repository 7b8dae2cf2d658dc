"""Owns the sequences and decides what runs next: continuous batching, chunked prefill, preemption.

It works on integers alone, so it is tested without a model.
"""

from collections import deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

import attrs

from inferloom._engine.groups import PageCopy
from inferloom._engine.memory import Memory
from inferloom._engine.sequence import Sequence, Status
from inferloom._engine.task import FIRST_BRANCH, Change, Continue, Finish, Fork, Task
from inferloom._graph.planning import DECODER, ENCODER
from inferloom.backend import Readout

MAX_DECODE_TOKENS = 8
"""A sequence with no more than this pending is in decode: one token, or one and its guesses."""

# Sequences that can share a step: the routine, and whether they are being scored. Scoring is kept
# apart so that its figures never depend on whether a neighbour needed whole logits.
Lane: TypeAlias = tuple[str, bool]


@attrs.frozen(kw_only=True)
class Limits:
    step_tokens: int
    output_rows: int
    """Vocabulary-wide rows in one step."""
    parallel: int


class Piece(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    wanted: range
    """The positions whose output rows go to the task."""


@attrs.frozen(kw_only=True)
class Step:
    routine: str
    pieces: list[Piece]

    page_tables: dict[str, list[list[int]]] = attrs.field(factory=dict)
    """For each group of memory, each piece's pages. Valid until the scheduler is next called."""

    copies: list[PageCopy] = attrs.field(factory=list)
    """To be made before the step runs."""


class Scheduler:
    def __init__(self, memory: Memory, limits: Limits):
        self.memory = memory
        self.preemptions = 0
        self.cached_tokens = 0
        self._limits = limits
        self._branches: dict[Task[Any], dict[int, Sequence]] = {}
        self._admitted: list[Sequence] = []  # oldest first
        self._waiting: dict[str, deque[Sequence]] = {DECODER: deque()}  # by routine
        self._last_turn: dict[Lane, int] = {}
        self._turn = 0

    @property
    def running_count(self) -> int:
        return len(self._admitted)

    @property
    def waiting_count(self) -> int:
        return sum(map(len, list(self._waiting.values())))  # another thread may add a routine

    @property
    def tasks(self) -> Collection[Task[Any]]:
        """Those that have a sequence left."""
        return self._branches.keys()

    def add(self, task: Task[Any]) -> None:
        work = task.work
        first = Sequence(
            task=task, branch=FIRST_BRANCH, tokens=list(work.tokens), wanted_from=work.wanted_from
        )
        self._branches[task] = {FIRST_BRANCH: first}
        self._waiting.setdefault(work.routine, deque()).append(first)

    def next_step(self) -> Step | None:
        # Only now, so that guesses which the last step proved wrong are never published.
        for sequence in self._admitted:
            self.memory.publish(sequence)
        while True:
            if self._waiting[DECODER]:
                self._admit_waiting()
            lanes = self._lanes()
            if not lanes:
                return None
            lane = min(lanes, key=lambda lane: self._last_turn.get(lane, 0))
            self._turn += 1
            self._last_turn[lane] = self._turn
            routine = lane[0]
            if routine not in (DECODER, ENCODER):
                return Step(routine=routine, pieces=self._whole_pieces(lanes[lane]))
            cut = self._decoder_pieces if routine == DECODER else self._whole_pieces
            if pieces := cut(lanes[lane]):
                return Step(
                    routine=routine,
                    pieces=pieces,
                    page_tables=self.memory.page_tables(piece.sequence for piece in pieces),
                    copies=self.memory.take_copies(),
                )

    def mark_computed(self, step: Step) -> None:
        for sequence, start, tokens, wanted in step.pieces:
            if sequence.status is Status.ENCODING:
                sequence.status = Status.RUNNING
                continue
            sequence.computed = start + len(tokens)
            if wanted:
                sequence.wanted_from = wanted.stop

    def apply(self, task: Task[Any], changes: Iterable[Change]) -> None:
        branches = self._branches[task]
        for change in changes:
            match change:
                case Continue(branch, keep, tokens):
                    self._continue(branches[branch], keep, tokens)
                case Fork(parent, branch):
                    branches[branch] = self._fork(branches[parent], branch)
                case Finish(branch):
                    self._queue_of(branches[branch]).remove(branches[branch])
                    self._finish(branches.pop(branch))
        if not branches:
            del self._branches[task]

    def drop_ended(self) -> None:
        """Forget the tasks that were cancelled or have failed."""
        for task in [task for task in self._branches if task.future.done()]:
            for sequence in self._branches.pop(task).values():
                self._finish(sequence)
        self._admitted = [each for each in self._admitted if each.holds_memory]
        self._waiting = {
            routine: deque(each for each in queue if each.status is Status.WAITING)
            for routine, queue in self._waiting.items()
        }

    def _lanes(self) -> dict[Lane, Iterable[Sequence]]:
        cached: dict[Lane, list[Sequence]] = {}
        for sequence in self._admitted:
            if sequence.ready:
                is_scored = sequence.task.work.readout is Readout.LOGPROBS
                is_encoding = sequence.status is Status.ENCODING
                lane = (ENCODER, False) if is_encoding else (DECODER, is_scored)
                cached.setdefault(lane, []).append(sequence)
        uncached = {
            (routine, False): queue
            for routine, queue in self._waiting.items()
            if queue and routine != DECODER
        }
        return {**cached, **uncached}

    def _admit_waiting(self) -> None:
        """Start waiting sequences in order, but only as the steps get room for their prompts.

        Waiting that long lets a prompt reuse what the ones just before it have computed.
        """
        backlog = sum(_backlog(sequence) for sequence in self._admitted if sequence.ready)
        while backlog < self._limits.step_tokens:
            sequence = next((each for each in self._waiting[DECODER] if each.ready), None)
            if sequence is None:
                return
            if backlog == 0:
                # Nothing that is running can make progress, so preempt until this sequence fits.
                while not self._admit(sequence, spare=0):
                    self._preempt(self._admitted[-1])
            elif self.running_count >= self._limits.parallel or not self._admit(
                sequence, spare=self.running_count
            ):
                return
            backlog += _backlog(sequence)

    def _whole_pieces(self, queue: Iterable[Sequence]) -> list[Piece]:
        """Attention without a cache needs all of a sequence in one step, however long it is."""
        pieces: list[Piece] = []
        budget = self._limits.step_tokens
        for sequence in queue:
            if sequence.status is Status.ENCODING:
                piece = Piece(sequence, 0, sequence.task.work.encoder_input, range(0))
            else:
                piece = _next_tokens(sequence, sequence.pending)
            budget -= len(piece.tokens)
            if pieces and budget < 0:
                break
            pieces.append(piece)
        return pieces

    def _decoder_pieces(self, lane: Iterable[Sequence]) -> list[Piece]:
        """A token from every sequence in decode, then chunks of prompts."""
        ready = sorted(lane, key=_is_in_prefill)
        budget, rows = self._limits.step_tokens, self._limits.output_rows
        # Streams wait for the whole step, so beside them prefill gets only part of one.
        is_streaming = any(each.computed and not _is_in_prefill(each) for each in ready)
        prefill_budget = max(1, budget // 4) if is_streaming else budget
        pieces: dict[Sequence, Piece] = {}
        for sequence in ready:
            is_prefill = _is_in_prefill(sequence)
            room = min(budget, prefill_budget) if is_prefill else budget
            count = min(sequence.pending, room, sequence.wanted_from - sequence.computed + rows)
            if count > 0 and self._make_room(sequence, count, pieces):
                pieces[sequence] = piece = _next_tokens(sequence, count)
                budget -= count
                prefill_budget -= count if is_prefill else 0
                rows -= len(piece.wanted)
        return list(pieces.values())

    def _make_room(self, sequence: Sequence, count: int, scheduled: dict[Sequence, Piece]) -> bool:
        """Preempt the newest sequences, which may include this one, until its tokens fit."""
        while sequence.holds_memory and not self.memory.extend(sequence, count):
            self._preempt(next(each for each in reversed(self._admitted) if each not in scheduled))
        return sequence.holds_memory

    def _admit(self, sequence: Sequence, spare: int) -> bool:
        start = self.memory.admit(sequence, spare)
        if start is None:
            return False
        self._waiting[DECODER].remove(sequence)
        self._admitted.append(sequence)
        sequence.status = Status.ENCODING if sequence.task.work.encoder_input else Status.RUNNING
        sequence.computed = start
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
            self.cached_tokens += start
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Take a sequence's memory away. It is first in line to be computed again."""
        self.memory.release(sequence)
        self._admitted.remove(sequence)
        self._waiting[DECODER].appendleft(sequence)
        sequence.status, sequence.computed = Status.WAITING, 0
        self.preemptions += 1

    def _continue(self, sequence: Sequence, keep: int, tokens: list[int]) -> None:
        if keep < sequence.computed:
            if self.memory.can_rewind:
                self.memory.rewind(sequence, keep)
                sequence.computed = keep
            else:
                self._preempt(sequence)
        sequence.tokens[keep:] = tokens
        sequence.wanted_from = keep
        del sequence.page_keys[keep // self.memory.page_size :]

    def _fork(self, parent: Sequence, branch: int) -> Sequence:
        child = attrs.evolve(
            parent, branch=branch, tokens=list(parent.tokens), page_keys=list(parent.page_keys)
        )
        if parent.holds_memory:
            self.memory.fork(parent, child)
        queue = self._queue_of(parent)
        queue.insert(queue.index(parent) + 1, child)
        return child

    def _finish(self, sequence: Sequence) -> None:
        if sequence.holds_memory:
            self.memory.release(sequence)
        sequence.status = Status.FINISHED

    def _queue_of(self, sequence: Sequence) -> list[Sequence] | deque[Sequence]:
        routine = sequence.task.work.routine
        return self._admitted if sequence.holds_memory else self._waiting[routine]


def _is_in_prefill(sequence: Sequence) -> bool:
    return sequence.pending > MAX_DECODE_TOKENS


def _backlog(sequence: Sequence) -> int:
    """The tokens that have to run before a sequence's next output."""
    is_encoding = sequence.status is Status.ENCODING
    return sequence.pending + (len(sequence.task.work.encoder_input) if is_encoding else 0)


def _next_tokens(sequence: Sequence, count: int) -> Piece:
    start, wanted_to = sequence.computed, sequence.task.work.wanted_to
    wanted = range(sequence.wanted_from, start + count if wanted_to is None else wanted_to)
    return Piece(sequence, start, sequence.tokens[start : start + count], wanted)
