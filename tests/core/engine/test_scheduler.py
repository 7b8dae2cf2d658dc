"""The scheduler and its memory under any order of events, with pages of tuples for a backend.

Each position's entry names all that decides it, so a wrongly shared, lost or overwritten page
shows the first time that it is read.
"""

import math
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from inferloom._engine.fairness import Client
from inferloom._engine.groups import EncoderOutput, FullAttention, Group
from inferloom._engine.memory import Memory
from inferloom._engine.pages import PagePool
from inferloom._engine.scheduler import Limits, Scheduler
from inferloom._engine.sequence import Status
from inferloom._engine.task import Continue, Finish, Fork, Output, Task, Work
from inferloom._graph.planning import DECODER, ENCODER, STATES
from inferloom.errors import BackendError

PAGE = 3
CONTEXT = 7 * PAGE
STATE = "state"
prompts = st.builds(
    lambda zeros, rest: [0] * zeros + rest,  # so that many start alike
    st.integers(0, 10),
    st.lists(st.integers(0, 1), min_size=1, max_size=4),
)
clients = st.integers(0, 3)


class RecurrentState(Group):
    """A kind of memory that the engine does not have: a page of state, which cannot go back."""

    can_rewind = False

    def resume_point(self, sequence, limit):
        return 0

    def pages_needed(self, sequence, start, stop):
        return 1 - len(self.tables[sequence])


class Wanderer(Task):
    """Goes on, goes back, forks and finishes at random, and checks the rows that it is given."""

    paused = False

    def __init__(self, work, seed, may_fork):
        super().__init__(work)
        self.draw = random.Random(seed)
        self.forks_left = 2 if may_fork else 0
        self.turns_left = 12
        self.tokens = {0: list(work.tokens)}
        self.expected_at = {0: work.wanted_from}

    def consume(self, output):
        branch, tokens = output.branch, self.tokens[output.branch]
        stop = output.position + len(output.rows)
        assert output.position == self.expected_at[branch], "every wanted row comes exactly once"
        assert output.rows == [entry(self.work, tokens, at) for at in range(output.position, stop)]
        self.expected_at[branch] = stop
        if stop < len(tokens) and self.draw.random() < 0.7:
            return []
        branches, changes = [branch], []
        if self.forks_left and self.draw.random() < 0.3:
            self.forks_left -= 1
            branches.append(max(self.tokens) + 1)
            changes.append(Fork(branch, branches[-1]))
        return changes + [self.next_change(each, tokens, stop) for each in branches]

    def next_change(self, branch, tokens, stop):
        self.turns_left -= 1
        keep = self.draw.choice([stop, stop, self.draw.randint(0, stop)])
        more = self.draw.choices([0, 1], k=self.draw.choice([1, 1, 4]))[: CONTEXT - keep]
        self.tokens[branch], self.expected_at[branch] = tokens[:keep] + more, keep
        is_over = self.work.routine != DECODER or self.turns_left <= 0 or not more
        return Finish(branch) if is_over else Continue(branch, keep, more)

    def outcome(self):
        return None


def entry(work, tokens, position):
    return work.salt, tuple(work.encoder_input), tuple(tokens[: position + 1])


class Scheduling(RuleBasedStateMachine):
    kind: str
    seen: Counter

    @initialize(
        extra_pages=st.integers(0, 8),
        idle_allowance=st.sampled_from([0, 99]),
        limits=st.builds(
            Limits,
            step_tokens=st.integers(1, 20),
            output_rows=st.integers(1, 5),
            parallel=st.integers(1, 4),
            stage_counts=st.sampled_from([{}, {STATES: 3, ENCODER: 2}]),
        ),
    )
    def start(self, extra_pages, idle_allowance, limits):
        self.reserved, self.most_pages = 0, math.inf
        pages = CONTEXT // PAGE * (2 if self.kind == ENCODER else 1) + extra_pages
        pool = PagePool(
            page_size=PAGE, limit=pages, idle_allowance=idle_allowance, reserve=self.reserve
        )
        self.groups = {DECODER: FullAttention(pool)}
        if self.kind == ENCODER:
            self.groups[ENCODER] = EncoderOutput(pool)
        if self.kind == STATE:
            self.groups[STATE] = RecurrentState(PagePool(page_size=PAGE, limit=2, idle_allowance=0))
        self.limits = limits
        self.scheduler = Scheduler(Memory(self.groups), limits)
        self.tasks = []
        self.clients = [Client(), Client(), Client(), Client(size=1000)]
        self.next_stage = {}
        self.cells, self.states = {}, {}

    def reserve(self, count):
        assert count > self.reserved
        if count > self.most_pages:
            self.seen["refusals"] += 1
            raise BackendError("There is no memory.")
        self.reserved = count

    @rule(most_pages=st.sampled_from([2, 5, math.inf]))
    def change_the_memory(self, most_pages):
        self.most_pages = most_pages

    @rule(
        tokens=prompts,
        encoder_input=st.sampled_from([[1], [1, 1], [0] * 7]),
        salt=st.sampled_from([b"", b"", b"adapter"]),
        wants_all=st.booleans(),
        reuse_prefix=st.sampled_from([True, True, False]),
        seed=st.integers(0, 1000),
        client=clients,
    )
    def add(self, tokens, encoder_input, salt, wants_all, reuse_prefix, seed, client):
        work = Work(
            tokens=tokens,
            wanted_from=0 if wants_all else len(tokens) - 1,
            encoder_input=encoder_input if self.kind == ENCODER else [],
            salt=salt,
            reuse_prefix=reuse_prefix,
        )
        self.submit(Wanderer(work, seed, may_fork=self.kind != STATE), client)

    @rule(tokens=prompts, client=clients)
    def add_uncached(self, tokens, client):
        self.submit(
            Wanderer(Work(routine=STATES, tokens=tokens, wanted_from=0), 0, may_fork=False), client
        )

    def submit(self, task, client):
        self.tasks.append(task)
        self.scheduler.add(task, self.clients[client])

    @precondition(lambda self: self.scheduler.tasks)
    @rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from(list(self.scheduler.tasks))).future.cancel()
        self.scheduler.drop_ended()

    @precondition(lambda self: self.scheduler.tasks)
    @rule(data=st.data())
    def pause_or_resume(self, data):
        task = data.draw(st.sampled_from(list(self.scheduler.tasks)))
        task.paused = not task.paused and task.work.routine == DECODER

    @rule()
    def abort_a_step(self):
        if step := self.scheduler.next_step():
            self.copy(step)

    @rule(steps_before=st.integers(0, 3))
    def fail_a_step(self, steps_before):
        """Not even its copies are made."""
        self.run_steps(steps_before)
        if (step := self.scheduler.next_step()) and (
            culprit := self.scheduler.isolate_failure(step)
        ):
            assert {piece.sequence.task for piece in step.pieces} == {culprit}
            culprit.fail(MemoryError())
            self.scheduler.drop_ended()

    @rule(count=st.integers(1, 8))
    def run_steps(self, count):
        for _ in range(count):
            self.run_step()

    def run_step(self):
        scheduler = self.scheduler
        step = scheduler.next_step()
        if step is None:
            assert all(task.paused for task in scheduler.tasks), "no work is left lying"
            return False
        self.check_limits(step)
        self.copy(step)
        if step.stage is not None:
            ((sequence, *_),) = step.pieces
            assert step.stage.number in (0, self.next_stage.get(sequence))
            self.next_stage[sequence] = step.stage.number + 1
            if step.is_partial:
                scheduler.mark_computed(step)
                return True
        results = [self.compute(step, index) for index in range(len(step.pieces))]
        scheduler.mark_computed(step)
        for (sequence, _, _, wanted), rows in zip(step.pieces, results, strict=True):
            if wanted:
                task = sequence.task
                scheduler.apply(
                    task, task.consume(Output(sequence.branch, wanted.start, rows, 0, 1))
                )
                if task not in scheduler.tasks:
                    task.complete()
        return True

    def check_limits(self, step):
        total = sum(len(piece.tokens) for piece in step.pieces)
        assert all(piece.tokens and not piece.sequence.task.paused for piece in step.pieces)
        if step.routine == DECODER:
            assert total <= self.limits.step_tokens and len(step.pieces) <= self.limits.parallel
            assert sum(len(piece.wanted) for piece in step.pieces) <= self.limits.output_rows
        else:
            assert total <= self.limits.step_tokens or len(step.pieces) == 1

    def copy(self, step):
        self.seen["copies"] += len(step.copies)
        for _, original, copy in step.copies:
            for offset in range(PAGE):
                self.cells[copy, offset] = self.cells.get((original, offset))

    def compute(self, step, index):
        """Do a backend's work for one piece, and return its wanted rows."""
        sequence, start, tokens, wanted = step.pieces[index]
        work = sequence.task.work
        if step.routine == STATES:
            return [entry(work, tokens, position) for position in wanted]

        def cell(group, position):
            page = step.page_tables[group][index][position // PAGE]
            assert group == STATE or page < self.reserved
            return page, position % PAGE

        encoded = [("encoded", tuple(work.encoder_input))] * len(work.encoder_input)
        if step.routine == ENCODER:
            assert tokens == work.encoder_input
            self.cells |= {cell(ENCODER, position): each for position, each in enumerate(encoded)}
            return []
        assert [self.cells[cell(ENCODER, at)] for at in range(len(encoded))] == encoded
        whole = sequence.task.tokens[sequence.branch][:start] + tokens
        for position in range(start):
            assert self.cells[cell(DECODER, position)] == entry(work, whole, position)
        for position in range(start, len(whole)):
            self.cells[cell(DECODER, position)] = entry(work, whole, position)
        if self.kind == STATE:
            page, _ = cell(STATE, 0)
            assert start == 0 or self.states[page] == whole[:start]
            self.states[page] = whole
        return [self.cells[cell(DECODER, position)] for position in wanted]

    @invariant()
    def status_and_pages_agree(self):
        scheduler = self.scheduler
        sequences = [
            each for task in scheduler.tasks for each in scheduler.roster.branches[task].values()
        ]
        statuses = Counter(sequence.status for sequence in sequences)
        admitted = statuses[Status.RUNNING] + statuses[Status.ENCODING]
        assert scheduler.running_count == min(admitted, self.limits.parallel)
        assert scheduler.running_count + scheduler.waiting_count == len(sequences)
        assert not statuses[Status.FINISHED]
        in_use = {pool: set() for pool in scheduler.roster.memory.pools}
        for group in self.groups.values():
            assert set(group.tables) == {each for each in sequences if each.holds_memory}
            in_use[group.pool].update(*group.tables.values())
        assert all(pool.used == len(pages) <= pool.limit for pool, pages in in_use.items())

    def teardown(self):
        """Whatever has happened, every task finishes and every page comes back."""
        if not hasattr(self, "scheduler"):
            return
        for task in self.tasks:
            task.paused = False
        assert any(not self.run_step() for _ in range(20_000)), "the tasks make no progress"
        assert all(task.future.done() for task in self.tasks)
        assert [pool.used for pool in self.scheduler.roster.memory.pools if pool.used] == []
        self.seen["preemptions"] += self.scheduler.roster.preemptions
        self.seen["cached tokens"] += self.scheduler.roster.cached_tokens


@pytest.mark.parametrize(
    ("kind", "expected_events"),
    [
        (DECODER, {"copies", "preemptions", "refusals", "cached tokens"}),
        (ENCODER, {"copies", "preemptions", "refusals", "cached tokens"}),
        (STATE, {"preemptions", "refusals"}),
    ],
)
def test_every_task_gets_its_own_rows_and_finishes(kind, expected_events):
    machine = type("Machine", (Scheduling,), {"kind": kind, "seen": Counter()})

    run_state_machine_as_test(machine, settings=settings(max_examples=100, stateful_step_count=30))

    assert set(+machine.seen) >= expected_events  # otherwise the runs prove little
