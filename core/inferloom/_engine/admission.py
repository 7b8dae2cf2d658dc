"""Decides which sequences hold memory: who is admitted next, and who is preempted for whom."""

from collections import Counter
from collections.abc import Container, Iterable

from inferloom._engine.fairness import Client, Throttle
from inferloom._engine.roster import Roster
from inferloom._engine.sequence import Sequence, Status
from inferloom._graph.planning import DECODER


class Admission:
    """There are `parallel` seats. A prompt takes one for each answer or beam that it will have."""

    def __init__(self, roster: Roster, throttle: Throttle, *, step_tokens: int, parallel: int):
        self._roster = roster
        self._throttle = throttle
        self._step_tokens = step_tokens
        self._parallel = parallel

        self.is_short_of_pages = False
        """From a preemption until a task ends. Admitting more meanwhile would only thrash."""

    def admit_waiting(self) -> None:
        """Clients take turns. If the next does not fit, a much smaller one may go ahead of it."""
        roster = self._roster
        while roster.waiting[DECODER]:
            firsts = (_first_ready(queue) for queue in roster.waiting[DECODER].values())
            heads = [sequence for sequence in firsts if sequence is not None]
            if not heads:
                return
            seats = Counter[Client]()
            for sequence in roster.admitted:
                seats[sequence.client] += sequence.seats
            in_turn = self._next_in_turn(heads, seats)
            if self._try_to_admit(in_turn, seats):
                continue
            smallest = min(heads, key=lambda each: each.client.size)
            may_go_ahead = self._throttle.is_much_larger(in_turn.client, than=smallest.client)
            if not (may_go_ahead and self._try_to_admit(smallest, seats)):
                return

    def make_room(self, sequence: Sequence, count: int, scheduled: Container[Sequence]) -> bool:
        """Preempt sequences, perhaps this very one, until its next `count` tokens fit."""
        roster = self._roster
        while sequence.holds_memory and not roster.memory.extend(sequence, count):
            others = [each for each in roster.admitted if each not in scheduled]
            self._preempt((self._preemptible_for(sequence, others) or others)[-1])
        return sequence.holds_memory

    def _next_in_turn(self, heads: list[Sequence], seats: Counter[Client]) -> Sequence:
        # Short of pages, the oldest task has to win, or tasks would evict each other for ever.
        if self.is_short_of_pages:
            return min(heads, key=lambda each: each.arrival)
        return min(heads, key=lambda s: (not self._is_rejoining(s), seats[s.client], s.arrival))

    def _try_to_admit(self, sequence: Sequence, seats: Counter[Client]) -> bool:
        """Return whether the sequence has left the queue."""
        roster = self._roster
        is_rejoining = self._is_rejoining(sequence)
        has_seat = is_rejoining or self._has_seat(sequence.client, seats)
        if self._can_progress() and (not has_seat or self._should_wait(sequence)):
            return False
        while self._can_progress():
            # A spare page for each running sequence, or the next step would preempt again.
            spare = 0 if is_rejoining else min(len(roster.admitted), self._parallel)
            if roster.admit(sequence, spare):
                return True
            stalled = [s for s in roster.admitted if s.task is sequence.task and not s.ready]
            if not (victims := stalled or self._preemptible_for(sequence, roster.admitted)):
                return False
            self._preempt(victims[-1])
        # Nothing that is running can make progress, so preempt until this sequence fits.
        while not roster.admit(sequence, spare=0):
            if not roster.admitted:  # the backend has no memory even for this one alone
                roster.drop(sequence.task)
                sequence.task.fail(roster.memory.shortage())
                self.is_short_of_pages = False
                break
            self._preempt(roster.admitted[-1])
        return True

    def _can_progress(self) -> bool:
        return any(sequence.ready for sequence in self._roster.admitted)

    def _is_rejoining(self, sequence: Sequence) -> bool:
        """Whether it is a preempted branch, for which the others of its task may be waiting."""
        return any(each.holds_memory for each in self._roster.branches[sequence.task].values())

    def _has_seat(self, client: Client, seats: Counter[Client]) -> bool:
        """Where others fill the seats, a client still gets its equal share of them."""
        equal_share = self._parallel // (len(seats) + (client not in seats))
        return seats.total() < self._parallel or seats[client] < equal_share

    def _should_wait(self, sequence: Sequence) -> bool:
        admitted = self._roster.admitted
        is_newer = sequence.arrival > admitted[0].arrival
        if self.is_short_of_pages and is_newer and not self._preemptible_for(sequence, admitted):
            return True
        # Starting later lets a prompt share what its siblings, or the prompts before it, compute.
        ahead = [
            each
            for each in admitted
            if each.ready and not self._throttle.is_much_larger(each.client, than=sequence.client)
        ]
        if any(each.task is sequence.task and _is_catching_up(each) for each in ahead):
            return True
        return sum(map(_backlog, ahead)) >= self._step_tokens

    def _preemptible_for(self, sequence: Sequence, others: Iterable[Sequence]) -> list[Sequence]:
        """Those that give up their pages to a small client. Among large ones the oldest wins."""
        throttle, client = self._throttle, sequence.client
        if not throttle.is_small(client):
            return []
        return [each for each in others if throttle.is_much_larger(each.client, than=client)]

    def _preempt(self, sequence: Sequence) -> None:
        self._roster.preempt(sequence)
        self.is_short_of_pages = True


def _first_ready(queue: Iterable[Sequence]) -> Sequence | None:
    return next((sequence for sequence in queue if sequence.ready), None)


def _is_catching_up(sequence: Sequence) -> bool:
    return sequence.status is Status.ENCODING or sequence.computed < sequence.wanted_from


def _backlog(sequence: Sequence) -> int:
    """The tokens that have to run before a sequence's next output."""
    is_encoding = sequence.status is Status.ENCODING
    return sequence.uncomputed + (len(sequence.task.work.encoder_input) if is_encoding else 0)
