"""Decides what runs next: continuous batching and chunked prefill, shared fairly among clients.

It works on integers alone, so it is tested without a model.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs

from inferloom._engine.admission import Admission
from inferloom._engine.fairness import Client, Throttle
from inferloom._engine.memory import Memory
from inferloom._engine.roster import Roster
from inferloom._engine.sequence import Sequence, Status
from inferloom._engine.step import Piece, Stage, Step
from inferloom._engine.task import Change, Task
from inferloom._graph.planning import DECODER, ENCODER
from inferloom.backend import Readout

MAX_DECODE_TOKENS = 8
"""A sequence with no more than this pending is in decode: one token, or one and its guesses."""

ByClient: TypeAlias = Mapping[Client, Collection[Sequence]]


class Lane(NamedTuple):
    """What sequences must have in common to share a step."""

    routine: str

    is_scored: bool = False
    """Kept apart so that a score never depends on whether a neighbour needed whole logits."""

    is_suspect: bool = False


@attrs.frozen(kw_only=True)
class Limits:
    step_tokens: int
    output_rows: int
    """Vocabulary-wide rows in one step."""
    parallel: int
    stage_counts: Mapping[str, int] = attrs.field(factory=dict)
    """For each routine that can be run in stages."""


class Scheduler:
    def __init__(self, memory: Memory, limits: Limits):
        self.roster = Roster(memory)
        self._limits = limits
        self._throttle = Throttle(limits.step_tokens)
        self._admission = Admission(
            self.roster, self._throttle, step_tokens=limits.step_tokens, parallel=limits.parallel
        )
        self._last_turn: dict[Lane, int] = {}
        self._turn = 0

    @property
    def running_count(self) -> int:
        """Forks beyond `parallel` keep the pages that they share, but wait for a slot."""
        return min(len(self.roster.admitted), self._limits.parallel)

    @property
    def waiting_count(self) -> int:
        return self.roster.waiting_count + max(0, len(self.roster.admitted) - self._limits.parallel)

    @property
    def tasks(self) -> Collection[Task[Any]]:
        """Those that have a sequence left."""
        return self.roster.branches.keys()

    def next_step(self) -> Step | None:
        roster = self.roster
        # Only now, so that guesses which the last step proved wrong are never published.
        for sequence in roster.admitted:
            roster.memory.publish(sequence)
        while True:
            self._admission.admit_waiting()
            lanes = self._lanes()
            if not lanes:
                return None
            heavy = self._throttle.heavy_among(c for lane in lanes.values() for c in lane)
            if not heavy:
                self._throttle.forgive()
            preemptions = roster.preemptions
            for lane in sorted(lanes, key=lambda lane: self._last_turn.get(lane, 0)):
                if step := self._step_of(lane, lanes[lane], heavy):
                    self._last_turn[lane] = self._next_turn()
                    if any(piece.sequence.client not in heavy for piece in step.pieces):
                        self._throttle.earn()
                    return step
                if roster.preemptions != preemptions:
                    break  # the lanes are out of date

    def apply(self, task: Task[Any], changes: Iterable[Change]) -> None:
        """Take a task's answer to its output."""
        self._admission.suspects.discard(task)
        self.roster.apply(task, changes)
        if task not in self.tasks:
            self._admission.task_ended(task)

    def drop_ended(self) -> None:
        """Forget the tasks that were cancelled or have failed."""
        for task in [task for task in self.tasks if task.future.done()]:
            self.roster.drop(task)
            self._admission.task_ended(task)

    def blame(self, step: Step) -> Task[Any] | None:
        """The task to fail for a failed step, or None if those in doubt are to be tried alone."""
        tasks = {piece.sequence.task for piece in step.pieces}
        # Whoever holds pages may be why the cache had to grow.
        holders = list(self.roster.admitted) if step.page_tables else []
        in_doubt = tasks.union(sequence.task for sequence in holders)
        if len(in_doubt) == 1 or (len(tasks) == 1 and tasks <= self._admission.suspects):
            return tasks.pop()
        self._admission.suspects |= in_doubt
        for sequence in holders:
            self.roster.preempt(sequence)
        return None

    def _lanes(self) -> dict[Lane, ByClient]:
        suspects = self._admission.suspects
        cached: dict[Lane, dict[Client, list[Sequence]]] = {}
        for sequence in self.roster.admitted:
            if sequence.ready:
                task, is_running = sequence.task, sequence.status is Status.RUNNING
                is_scored = is_running and task.work.readout is Readout.LOGPROBS
                lane = Lane(DECODER if is_running else ENCODER, is_scored, task in suspects)
                cached.setdefault(lane, {}).setdefault(sequence.client, []).append(sequence)
        uncached = {
            Lane(routine): queues
            for routine, queues in self.roster.waiting.items()
            if queues and routine != DECODER
        }
        return {**cached, **uncached}

    def _step_of(self, lane: Lane, ready: ByClient, heavy: set[Client]) -> Step | None:
        if lane.routine == DECODER:
            pieces, stage = self._decoder_pieces(ready, heavy), None
        else:
            pieces, stage = self._whole_pieces(lane.routine, ready, heavy)
        if not pieces:
            return None
        if not pieces[0].sequence.holds_memory:
            return Step(routine=lane.routine, pieces=pieces, stage=stage)
        memory = self.roster.memory
        return Step(
            routine=lane.routine,
            pieces=pieces,
            stage=stage,
            page_tables=memory.page_tables(piece.sequence for piece in pieces),
            copies=memory.take_copies(),
        )

    def _decoder_pieces(self, ready: ByClient, heavy: set[Client]) -> list[Piece]:
        """A token from every sequence in decode, then chunks of prompts, then heavy clients."""
        slotted = self._share_slots(ready)
        slotted.sort(key=_is_in_prefill)
        if heavy:
            slotted.sort(key=lambda each: each.client.last_turn if each.client in heavy else -1)
        budget, rows = self._limits.step_tokens, self._limits.output_rows
        # Streams wait for the whole step, so beside them prefill gets only part of one.
        is_streaming = any(each.computed and not _is_in_prefill(each) for each in slotted)
        prefill_budget = max(1, budget // 4) if is_streaming else budget
        pieces: dict[Sequence, Piece] = {}
        for sequence in slotted:
            is_prefill, client = _is_in_prefill(sequence), sequence.client
            room = min(budget, prefill_budget) if is_prefill else budget
            # One sequence in decode is never throttled, however long its client has run.
            is_throttled = client in heavy and (is_prefill or len(ready[client]) > 1)
            if is_throttled:
                room = min(room, self._throttle.credit)
            count = min(sequence.pending, room, sequence.wanted_from - sequence.computed + rows)
            if count > 0 and self._admission.make_room(sequence, count, pieces):
                pieces[sequence] = piece = _next_tokens(sequence, count)
                budget -= count
                prefill_budget -= count if is_prefill else 0
                rows -= len(piece.wanted)
                if is_throttled:
                    self._throttle.spend(count)
                    client.last_turn = self._next_turn()
        return list(pieces.values())

    def _share_slots(self, ready: ByClient) -> list[Sequence]:
        """At most `parallel` sequences, oldest first: each client's first, then its second, ..."""
        sequences = [sequence for queue in ready.values() for sequence in queue]
        if len(sequences) > self._limits.parallel:
            rank = {each: place for queue in ready.values() for place, each in enumerate(queue)}
            sequences = sorted(sequences, key=rank.__getitem__)[: self._limits.parallel]
        return sorted(sequences, key=lambda each: each.arrival)

    def _whole_pieces(
        self, routine: str, ready: ByClient, heavy: set[Client]
    ) -> tuple[list[Piece], Stage | None]:
        """Attention without a cache needs all of a sequence at once. Clients take turns."""
        pieces: list[Piece] = []
        budget, stage = self._limits.step_tokens, None
        for client in sorted(ready, key=lambda client: client.last_turn):
            for sequence in ready[client]:
                piece = _whole(sequence)
                is_suspect = sequence.task in self._admission.suspects
                cost = len(piece.tokens)
                if pieces and (cost > budget or is_suspect):
                    break
                if client in heavy and self._throttle.credit <= 0:
                    break
                pieces.append(piece)
                budget = 0 if is_suspect else budget - cost
                stage_count = self._limits.stage_counts.get(routine, 1)
                if cost > self._limits.step_tokens and stage_count > 1:
                    stage = Stage(sequence.stage, is_last=sequence.stage == stage_count - 1)
                    cost //= stage_count
                if client in heavy:
                    self._throttle.spend(cost)
        # Whoever came first, and so had the whole budget, goes to the end of the line.
        for piece in reversed(pieces):
            piece.sequence.client.last_turn = self._next_turn()
        return pieces, stage

    def _next_turn(self) -> int:
        self._turn += 1
        return self._turn


def _is_in_prefill(sequence: Sequence) -> bool:
    return sequence.pending > MAX_DECODE_TOKENS


def _whole(sequence: Sequence) -> Piece:
    if sequence.status is Status.ENCODING:
        return Piece(sequence, 0, sequence.task.work.encoder_input, range(0))
    return _next_tokens(sequence, sequence.pending)


def _next_tokens(sequence: Sequence, count: int) -> Piece:
    start, wanted_to = sequence.computed, sequence.task.work.wanted_to
    wanted = range(sequence.wanted_from, start + count if wanted_to is None else wanted_to)
    return Piece(sequence, start, sequence.tokens[start : start + count], wanted)
