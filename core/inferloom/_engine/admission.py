"""Decides which sequences hold memory: who is admitted next, and who is preempted for whom."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from inferloom._engine.fairness import Throttle
from inferloom._engine.roster import Roster
from inferloom._engine.sequence import Sequence, Status
from inferloom._engine.task import Task
from inferloom._graph.planning import DECODER


class Admission:
    def __init__(self, roster: Roster, throttle: Throttle, *, step_tokens: int, parallel: int):
        self._roster = roster
        self._throttle = throttle
        self._step_tokens = step_tokens
        self._parallel = parallel

        self.suspects: set[Task[Any]] = set()
        """Tasks that a failed step may be due to. They are tried one at a time."""

        self._is_short_of_pages = False
        """From a preemption until a task ends. Admitting more meanwhile would only thrash."""

    def task_ended(self, task: Task[Any]) -> None:
        self.suspects.discard(task)
        self._is_short_of_pages = False

    def admit_waiting(self) -> None:
        """Clients take turns. Only one that is much smaller may pass the one whose turn it is."""
        roster = self._roster
        while roster.waiting[DECODER]:
            firsts = (_first_ready(queue) for queue in roster.waiting[DECODER].values())
            heads = [sequence for sequence in firsts if sequence is not None]
            if not heads:
                return
            held = Counter(() if self._is_short_of_pages else (s.client for s in roster.admitted))
            in_turn = min(heads, key=lambda each: (held[each.client], each.arrival))
            smallest = min(heads, key=lambda each: each.client.demand)
            may_pass = self._throttle.dwarfs(in_turn.client, smallest.client)
            if not (self._try_to_admit(in_turn) or (may_pass and self._try_to_admit(smallest))):
                return

    def make_room(self, sequence: Sequence, count: int, scheduled: Container[Sequence]) -> bool:
        """Preempt sequences, perhaps this very one, until its next `count` tokens fit."""
        roster = self._roster
        while sequence.holds_memory and not roster.memory.extend(sequence, count):
            others = [each for each in roster.admitted if each not in scheduled]
            self._preempt((self._yielding_to(sequence, others) or others)[-1])
        return sequence.holds_memory

    def _try_to_admit(self, sequence: Sequence) -> bool:
        roster = self._roster
        if self._can_progress() and (not self._has_slot(sequence) or self._should_wait(sequence)):
            return False
        while self._can_progress():
            # A spare page for each running sequence, or the next step would preempt again.
            if roster.admit(sequence, spare=min(len(roster.admitted), self._parallel)):
                return True
            if not (victims := self._yielding_to(sequence, roster.admitted)):
                return False
            self._preempt(victims[-1])
        # Nothing that is running can make progress, so preempt until this sequence fits.
        while not roster.admit(sequence, spare=0):
            self._preempt(roster.admitted[-1])
        return True

    def _can_progress(self) -> bool:
        return any(sequence.ready for sequence in self._roster.admitted)

    def _has_slot(self, sequence: Sequence) -> bool:
        """Where one client fills the slots, another may come in and share them."""
        admitted = self._roster.admitted
        if len(admitted) < self._parallel:
            return True
        clients = {each.client for each in admitted}
        return sequence.client not in clients and len(clients) < self._parallel

    def _should_wait(self, sequence: Sequence) -> bool:
        admitted, task = self._roster.admitted, sequence.task
        if task in self.suspects and any(each.task in self.suspects for each in admitted):
            return True
        is_newer = sequence.arrival > admitted[0].arrival
        if self._is_short_of_pages and is_newer and not self._yielding_to(sequence, admitted):
            return True
        # Starting later lets a prompt share what its siblings, or the prompts before it, compute.
        dwarfs, client = self._throttle.dwarfs, sequence.client
        ahead = [each for each in admitted if each.ready and not dwarfs(each.client, client)]
        if any(each.task is task and _is_catching_up(each) for each in ahead):
            return True
        return sum(map(_backlog, ahead)) >= self._step_tokens

    def _yielding_to(self, sequence: Sequence, others: Iterable[Sequence]) -> list[Sequence]:
        """Those that give up their pages to a small request. Among large ones the oldest wins."""
        if not self._throttle.is_small(sequence.client):
            return []
        return [each for each in others if self._throttle.dwarfs(each.client, sequence.client)]

    def _preempt(self, sequence: Sequence) -> None:
        self._roster.preempt(sequence)
        self._is_short_of_pages = True


def _first_ready(queue: Iterable[Sequence]) -> Sequence | None:
    return next((sequence for sequence in queue if sequence.ready), None)


def _is_catching_up(sequence: Sequence) -> bool:
    return sequence.status is Status.ENCODING or sequence.computed < sequence.wanted_from


def _backlog(sequence: Sequence) -> int:
    """The tokens that have to run before a sequence's next output."""
    is_encoding = sequence.status is Status.ENCODING
    return sequence.pending + (len(sequence.task.work.encoder_input) if is_encoding else 0)
