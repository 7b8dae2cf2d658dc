"""Decides what runs next: continuous batching and chunked prefill, shared fairly among clients.

It touches no model, so it is tested without one.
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
from inferloom._engine.task import MAX_DECODE_TOKENS, Change, Task
from inferloom._graph.planning import DECODER, ENCODER, PREFILL
from inferloom.backend import Readout

# The prefill routine skips some layers but takes an extra step, which fewer rows would not repay.
_LEAST_PREFILL_ROWS = 16

ByClient: TypeAlias = Mapping[Client, Collection[Sequence]]


class Lane(NamedTuple):
    """What sequences must have in common to share a step."""

    routine: str

    is_scored: bool = False
    """Kept apart so that a score never depends on whether a neighbour needed whole logits."""


@attrs.frozen(kw_only=True)
class Limits:
    step_tokens: int
    output_rows: int
    """Vocabulary-wide rows in one step."""
    parallel: int
    stage_counts: Mapping[str, int] = attrs.field(factory=dict)
    """For each routine that can be run in stages."""
    has_prefill_routine: bool = False
    has_whole_rows: bool = False


class Scheduler:
    def __init__(self, memory: Memory, limits: Limits):
        self.roster = Roster(memory)
        self.limits = limits
        self._plain_rows = min(limits.parallel, limits.output_rows, limits.step_tokens)
        self._throttle = Throttle(limits.step_tokens)
        self._admission = Admission(
            self.roster, self._throttle, step_tokens=limits.step_tokens, parallel=limits.parallel
        )
        self._suspects: set[Task[Any]] = set()  # were in a step that failed, and now run alone
        self._last_turn: dict[Lane, int] = {}
        self._turn = 0

    @property
    def running_count(self) -> int:
        """Forks beyond `parallel` keep the pages that they share, but wait for a seat."""
        return min(len(self.roster.admitted), self.limits.parallel)

    @property
    def waiting_count(self) -> int:
        return self.roster.waiting_count + max(0, len(self.roster.admitted) - self.limits.parallel)

    @property
    def tasks(self) -> Collection[Task[Any]]:
        """Those that have a sequence left."""
        return self.roster.branches.keys()

    def add(self, task: Task[Any], client: Client) -> None:
        client.last_turn = client.last_turn or self._next_turn()
        self.roster.add(task, client)

    def next_step(self) -> Step | None:
        roster = self.roster
        if not roster.branches:
            return None
        # Only now, so that guesses which the last step proved wrong have been taken back.
        for sequence in roster.admitted:
            roster.memory.settle(sequence)
        if self._is_plain_decode() and (step := self._plain_decode_step()):
            return step
        while True:
            self._admission.admit_waiting()
            lanes = self._lanes()
            if not lanes:
                return None
            if step := self._step_of_next_lane(lanes):
                return step

    def mark_computed(self, step: Step) -> None:
        self.roster.mark_computed(step)
        self._suspects.discard(step.pieces[0].sequence.task)

    def apply(self, task: Task[Any], changes: Iterable[Change]) -> bool:
        """Take a task's reply to its output. Return whether that has ended it."""
        self.roster.apply(task, changes)
        if has_ended := task not in self.roster.branches:
            self._admission.is_short_of_pages = False
        return has_ended

    def drop_ended(self) -> None:
        """Forget the tasks that were cancelled or have failed."""
        for task in [task for task in self.tasks if task.future.done()]:
            self.roster.drop(task)
            self._admission.is_short_of_pages = False
        self._suspects.intersection_update(self.tasks)

    def isolate_failure(self, step: Step) -> Task[Any] | None:
        """Return a failed step's task if it had only one. Several are tried again, each alone."""
        self.roster.abandon(step)
        if step.copies:  # they may not have been made, so no page can be trusted to be filled
            for sequence in list(self.roster.admitted):
                self.roster.preempt(sequence)
        tasks = {piece.sequence.task for piece in step.pieces}
        if len(tasks) == 1:
            return tasks.pop()
        self._suspects |= tasks
        return None

    def _is_plain_decode(self) -> bool:
        """Whether each sequence has one token to run and all fit, which leaves nothing to decide.

        Most steps are like that, and deciding would take a tenth of a small model's time.
        """
        admitted = self.roster.admitted
        if self.roster.waiting_count or self._suspects or len(admitted) > self._plain_rows:
            return False
        clients = set()
        for each in admitted:
            if (
                each.status is not Status.RUNNING
                or not each.computed == each.wanted_from == len(each.tokens) - 1
                or each.task.paused
                or each.task.work.readout is Readout.LOGPROBS
            ):
                return False
            clients.add(each.client)
        # Only a client with several sequences can be throttled, and only beside another.
        return len(clients) in (1, len(admitted))

    def _plain_decode_step(self) -> Step | None:
        pieces: dict[Sequence, Piece] = {}
        for sequence in list(self.roster.admitted):
            if self._admission.make_room(sequence, 1, pieces):
                pieces[sequence] = _next_tokens(sequence, 1)
        return self._with_memory(DECODER, list(pieces.values())) if pieces else None

    def _lanes(self) -> dict[Lane, ByClient]:
        with_kv_cache: dict[Lane, dict[Client, list[Sequence]]] = {}
        has_prefill = self.limits.has_prefill_routine
        for sequence in self.roster.admitted:
            if sequence.ready:
                if sequence.status is Status.ENCODING:
                    lane = Lane(ENCODER)
                elif (
                    has_prefill and sequence.wanted_from - sequence.computed >= _LEAST_PREFILL_ROWS
                ):
                    lane = Lane(PREFILL)
                else:
                    lane = Lane(DECODER, sequence.task.work.readout is Readout.LOGPROBS)
                with_kv_cache.setdefault(lane, {}).setdefault(sequence.client, []).append(sequence)
        without_kv_cache = {
            Lane(routine): queues
            for routine, queues in self.roster.waiting.items()
            if queues and routine != DECODER
        }
        return {**with_kv_cache, **without_kv_cache}

    def _step_of_next_lane(self, lanes: dict[Lane, ByClient]) -> Step | None:
        """None if a preemption has put the lanes out of date."""
        heavy = self._throttle.find_heavy({client for lane in lanes.values() for client in lane})
        preemptions = self.roster.preemptions
        for lane in sorted(lanes, key=lambda lane: self._last_turn.get(lane, 0)):
            ready, throttled = lanes[lane], heavy
            if self._suspects and (alone := self._one_suspect(ready)):
                ready, throttled = alone, set()
            if step := self._step_of(lane.routine, ready, throttled):
                self._last_turn[lane] = self._next_turn()
                if heavy and any(piece.sequence.client not in heavy for piece in step.pieces):
                    self._throttle.pay(heavy)
                return step
            if self.roster.preemptions != preemptions:
                return None
        raise AssertionError("The smallest client is never heavy, so its lane has a step.")

    def _one_suspect(self, ready: ByClient) -> ByClient | None:
        for client, sequences in ready.items():
            for first in sequences:
                if first.task in self._suspects:
                    return {client: [each for each in sequences if each.task is first.task]}
        return None

    def _step_of(self, routine: str, ready: ByClient, heavy: set[Client]) -> Step | None:
        if routine in (DECODER, PREFILL):
            pieces, stage = self._decoder_pieces(routine, ready, heavy), None
        else:
            pieces = self._unsplit_pieces(routine, ready, heavy)
            stage = self._stage(routine, pieces[0]) if pieces else None
        if not pieces:
            return None
        if not pieces[0].sequence.holds_memory:
            return Step(routine=routine, pieces=pieces, stage=stage)
        return self._with_memory(routine, pieces, stage)

    def _with_memory(self, routine: str, pieces: list[Piece], stage: Stage | None = None) -> Step:
        memory = self.roster.memory
        return Step(
            routine=routine,
            pieces=pieces,
            stage=stage,
            page_tables=memory.page_tables([piece.sequence for piece in pieces]),
            copies=memory.take_copies(),
        )

    def _decoder_pieces(self, routine: str, ready: ByClient, heavy: set[Client]) -> list[Piece]:
        """A token from every sequence in decode, then chunks of prompts, then heavy clients."""
        seated = self._share_seats(ready, heavy)
        seated.sort(key=lambda each: (each.client in heavy, _is_in_prefill(each), each.arrival))
        budget, rows, beside = self.limits.step_tokens, self.limits.output_rows, seated
        if routine == PREFILL:
            rows, beside = 0, [each for each in self.roster.admitted if each.ready]
        # Sequences in decode wait for the whole step, so beside them prefill gets only part of one.
        is_decoding = any(each.computed and not _is_in_prefill(each) for each in beside)
        prefill_budget = max(1, budget // 4) if is_decoding else budget
        for client in heavy.intersection(ready):
            client.credit = min(client.credit, self._throttle.share)
        pieces: dict[Sequence, Piece] = {}
        memory = self.roster.memory
        for sequence in seated:
            is_prefill, client = _is_in_prefill(sequence), sequence.client
            room = min(budget, prefill_budget) if is_prefill else budget
            # One sequence in decode is never throttled, however long its client has run.
            is_throttled = client in heavy and (is_prefill or len(ready[client]) > 1)
            if is_throttled:
                room = min(room, int(client.credit))
            rows_without_output = sequence.wanted_from - sequence.computed
            count = min(sequence.uncomputed, room, rows_without_output + rows)
            if memory.has_state:
                count = memory.until_state_is_wanted(sequence, count)
            if count > 0 and self._admission.make_room(sequence, count, pieces):
                pieces[sequence] = piece = _next_tokens(sequence, count)
                budget -= count
                prefill_budget -= count if is_prefill else 0
                rows -= len(piece.wanted)
                client.credit -= count if is_throttled else 0
        return list(pieces.values())

    def _share_seats(self, ready: ByClient, heavy: set[Client]) -> list[Sequence]:
        """At most `parallel` sequences: each client's oldest, then its second oldest, and so on."""
        sequences = [sequence for queue in ready.values() for sequence in queue]
        if len(sequences) > self.limits.parallel:
            place = {each: place for queue in ready.values() for place, each in enumerate(queue)}
            sequences.sort(key=lambda each: (place[each], each.client in heavy))
        return sequences[: self.limits.parallel]

    def _unsplit_pieces(self, routine: str, ready: ByClient, heavy: set[Client]) -> list[Piece]:
        """Attention without a cache needs all of a sequence at once. Clients take turns."""
        pieces: list[Piece] = []
        budget = self.limits.step_tokens
        for client in sorted(ready, key=lambda client: client.last_turn):
            for sequence in ready[client]:
                piece = _unsplit(sequence)
                if pieces and len(piece.tokens) > budget:
                    break
                if client in heavy:
                    cost = len(piece.tokens) / self._stage_count(routine, piece)
                    if cost > client.credit:
                        break
                    client.credit -= cost
                pieces.append(piece)
                budget -= len(piece.tokens)
        # Whoever came first, and so had the whole budget, goes to the end of the line.
        for piece in reversed(pieces):
            piece.sequence.client.last_turn = self._next_turn()
        return pieces

    def _stage(self, routine: str, piece: Piece) -> Stage | None:
        count, number = self._stage_count(routine, piece), piece.sequence.stage
        return Stage(number, is_last=number == count - 1) if count > 1 else None

    def _stage_count(self, routine: str, piece: Piece) -> int:
        is_long = len(piece.tokens) > self.limits.step_tokens
        return self.limits.stage_counts.get(routine, 1) if is_long else 1

    def _next_turn(self) -> int:
        self._turn += 1
        return self._turn


def _is_in_prefill(sequence: Sequence) -> bool:
    return sequence.uncomputed > MAX_DECODE_TOKENS


def _unsplit(sequence: Sequence) -> Piece:
    if sequence.status is Status.ENCODING:
        return Piece(sequence, 0, sequence.task.work.encoder_input, range(0))
    return _next_tokens(sequence, sequence.uncomputed)


def _next_tokens(sequence: Sequence, count: int) -> Piece:
    start, wanted_to = sequence.computed, sequence.task.work.wanted_to
    wanted = range(sequence.wanted_from, start + count if wanted_to is None else wanted_to)
    return Piece(sequence, start, sequence.tokens[start : start + count], wanted)
