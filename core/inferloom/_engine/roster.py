"""The one owner of the sequences. Every change of a sequence's status or position is made here."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any

import attrs

from inferloom._engine.fairness import Client
from inferloom._engine.memory import Memory
from inferloom._engine.sequence import Sequence, Status
from inferloom._engine.step import Step
from inferloom._engine.task import FIRST_BRANCH, Change, Continue, Finish, Follow, Fork, Guess, Task
from inferloom._graph.planning import DECODER


class Roster:
    def __init__(self, memory: Memory):
        self.memory = memory
        self.branches: dict[Task[Any], dict[int, Sequence]] = {}
        """The sequences of each task that has any left."""
        self.admitted: list[Sequence] = []
        """Those that hold memory, the oldest task's first."""
        self.waiting: dict[str, dict[Client, deque[Sequence]]] = {DECODER: {}}
        """The others, by routine and client."""
        self.waiting_count = 0
        self.preemptions = 0
        self.cached_tokens = 0
        self._arrivals = itertools.count()

    def add(self, task: Task[Any], client: Client) -> None:
        work = task.work
        first = Sequence(
            task=task,
            client=client,
            arrival=next(self._arrivals),
            branch=FIRST_BRANCH,
            tokens=list(work.tokens),
            original_length=len(work.tokens),
            wanted_from=work.wanted_from,
            drafted_from=len(work.tokens),
        )
        self.branches[task] = {FIRST_BRANCH: first}
        self._enqueue(first)
        # A long conversation is a small request if the prefix cache has most of it.
        cached = self.memory.resume_point(first) if work.reuse_prefix else 0
        client.size += (len(work.tokens) - cached + len(work.encoder_input)) * work.branch_count

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give a waiting sequence its memory, if that leaves `spare` pages."""
        sibling, shared = self._closest_sibling(sequence)
        start = self.memory.admit(sequence, spare, sibling, shared)
        if start is None:
            return False
        self._dequeue(sequence)
        must_encode = sequence.task.work.encoder_input and sibling is None
        sequence.status = Status.ENCODING if must_encode else Status.RUNNING
        sequence.computed = start
        sequence.snapshots = self.memory.plan_snapshots(sequence)
        self._enqueue(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
            self.cached_tokens += start
        return True

    def _closest_sibling(self, sequence: Sequence) -> tuple[Sequence | None, int]:
        """The running branch of its task with which a sequence can share the most positions.

        Without it, beams that were preempted would each hold a copy of what they had in common.
        """
        memory = self.memory
        shared = {
            each: memory.rewind_point(
                each, min(each.computed, sequence.wanted_from, sequence.common_length(each))
            )
            for each in self.branches[sequence.task].values()
            if each.status is Status.RUNNING
        }
        sibling, position = max(shared.items(), key=lambda item: item[1], default=(None, 0))
        if sibling and not memory.keeps_every_position and position < memory.resume_point(sequence):
            return None, 0
        return sibling, position

    def preempt(self, sequence: Sequence) -> None:
        """Take a sequence's memory away. It will be computed again."""
        self._dequeue(sequence)
        self.memory.release(sequence)
        sequence.status, sequence.computed, sequence.stage = Status.WAITING, 0, 0
        self._enqueue(sequence)
        self.preemptions += 1

    def mark_computed(self, step: Step) -> None:
        is_partial = step.is_partial
        for sequence, start, tokens, wanted in step.pieces:
            if is_partial:
                sequence.stage += 1
            elif sequence.status is Status.ENCODING:
                sequence.status = Status.RUNNING
            else:
                sequence.computed = start + len(tokens)
                if wanted:
                    sequence.wanted_from = wanted.stop

    def abandon(self, step: Step) -> None:
        """The step did not finish, so a state that it was to overwrite is lost."""
        for sequence, *_ in step.pieces:
            if self.memory.has_state and sequence.holds_memory:
                self._go_back(sequence, sequence.computed)

    def apply(self, task: Task[Any], changes: Iterable[Change]) -> None:
        branches = self.branches[task]
        for change in changes:
            match change:
                case Continue(branch, keep, tokens):
                    self._continue(branches[branch], keep, tokens)
                case Follow(branch, keep, tokens, settled):
                    sequence = branches[branch]
                    self._continue(sequence, keep, tokens)
                    sequence.drafted_from, sequence.settled = len(sequence.tokens), settled
                    sequence.wanted_from = len(sequence.tokens) - 1
                case Guess(branch, text):
                    branches[branch].text = text
                    self._continue(branches[branch], len(text.tokens) - 1, text.tokens[-1:])
                case Fork(parent, branch):
                    branches[branch] = self._fork(branches[parent], branch)
                case Finish(branch):
                    self._pass_memory_on(branches[branch])
                    self._finish(branches.pop(branch))
        if not branches:
            del self.branches[task]

    def add_draft(self, task: Task[Any], branch: int, draft: list[int]) -> None:
        """After a `Guess` has been applied."""
        sequence = self.branches[task][branch]
        sequence.tokens += draft
        sequence.client.size += len(draft)

    def drop(self, task: Task[Any]) -> None:
        for sequence in self.branches.pop(task).values():
            self._finish(sequence)

    def _continue(self, sequence: Sequence, keep: int, tokens: list[int]) -> None:
        if keep < sequence.computed:
            self._go_back(sequence, keep)
        sequence.tokens[keep:] = tokens
        sequence.wanted_from, sequence.drafted_from = keep, keep + 1
        sequence.original_length = min(sequence.original_length, keep)
        sequence.client.size += len(tokens)
        del sequence.page_keys[keep // self.memory.page_size :]

    def _go_back(self, sequence: Sequence, limit: int) -> None:
        position = self.memory.rewind_point(sequence, limit)
        if position == 0 < limit:  # the prefix cache may have more
            self.preempt(sequence)
        else:
            self.memory.rewind(sequence, position)
            sequence.computed = position

    def _fork(self, parent: Sequence, branch: int) -> Sequence:
        child = attrs.evolve(
            parent, branch=branch, tokens=list(parent.tokens), page_keys=list(parent.page_keys)
        )
        if parent.holds_memory:
            self.memory.fork(parent, child)
        self._enqueue(child)
        return child

    def _pass_memory_on(self, sequence: Sequence) -> None:
        """A task's last holder of memory lets a preempted sibling fork from it before it goes."""
        others = [each for each in self.branches[sequence.task].values() if each is not sequence]
        if sequence.holds_memory and not any(each.holds_memory for each in others):
            heir = next((each for each in others if each.ready), None)
            if heir is not None:
                self.admit(heir, spare=0)

    def _finish(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        if sequence.holds_memory:
            self.memory.release(sequence)
            is_last = not self.branches.get(sequence.task)  # not every beam that is pruned
            if self.memory.disk is not None and is_last:
                self.memory.disk.offer(sequence)
        sequence.status = Status.FINISHED

    def _enqueue(self, sequence: Sequence) -> None:
        queue: list[Sequence] | deque[Sequence] = self.admitted
        if not sequence.holds_memory:
            queues = self.waiting.setdefault(sequence.task.work.routine, {})
            queue = queues.setdefault(sequence.client, deque())
            self.waiting_count += 1
        bisect.insort(queue, sequence, key=lambda each: each.arrival)

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence.holds_memory:
            self.admitted.remove(sequence)
            return
        queues = self.waiting[sequence.task.work.routine]
        queues[sequence.client].remove(sequence)
        if not queues[sequence.client]:
            del queues[sequence.client]
        self.waiting_count -= 1
