"""The scheduler and its memory under any order of events, with pages of tuples for a backend.

Each position's entry names all that decides it, so a wrongly shared, lost or overwritten page
shows the first time that it is read.
"""

import functools
import math
import random
from collections import Counter

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from inferloom._engine import scheduler as scheduler_module
from inferloom._engine.fairness import Client
from inferloom._engine.groups import EncoderOutput, FullAttention
from inferloom._engine.memory import Memory
from inferloom._engine.pages import Keep, PagePool
from inferloom._engine.scheduler import Limits, Scheduler
from inferloom._engine.sequence import Status
from inferloom._engine.snapshots import Spacing
from inferloom._engine.state import STATE, RecurrentState
from inferloom._engine.task import Continue, Finish, Fork, Output, Task, Work
from inferloom._engine.window import WINDOW, SlidingWindow
from inferloom._graph.planning import DECODER, ENCODER, PREFILL, STATES
from support.page_supply import CountingSupply

PAGE = 3
CONTEXT = 7 * PAGE
prompts = st.builds(
    lambda zeros, rest: [0] * zeros + rest,  # so that many start alike
    st.integers(0, 10),
    st.lists(st.integers(0, 1), min_size=1, max_size=4),
)
clients = st.integers(0, 3)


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
    kinds: tuple[str, ...]
    seen: Counter

    @initialize(
        extra_pages=st.integers(0, 8),
        idle_pages=st.sampled_from([0, 99, 99]),
        window=st.sampled_from([1, 2, 4, 7]),
        spacing=st.sampled_from([PAGE, 3 * PAGE]),
        limits=st.builds(
            Limits,
            step_tokens=st.integers(1, 20),
            output_rows=st.integers(1, 5),
            parallel=st.integers(1, 4),
            stage_counts=st.sampled_from([{}, {STATES: 3, ENCODER: 2}]),
            has_prefill_routine=st.booleans(),
        ),
    )
    def start(self, extra_pages, idle_pages, window, spacing, limits):
        self.supplies = {}

        def pool(kind, limit):
            supply = self.supplies[kind] = CountingSupply(limit, idle_pages)
            return PagePool(page_size=PAGE, limit=limit, supply=supply, kind=kind)

        pages = CONTEXT // PAGE * (2 if ENCODER in self.kinds else 1) + extra_pages
        self.groups = groups = {DECODER: FullAttention(pool("full", pages))}
        if ENCODER in self.kinds:
            groups[ENCODER] = EncoderOutput(groups[DECODER].pool)
        if WINDOW in self.kinds:
            sizes = {"window": window, "step_tokens": limits.step_tokens}
            groups[WINDOW] = SlidingWindow(pool(WINDOW, pages), **sizes)
        if STATE in self.kinds:
            groups[STATE] = RecurrentState(pool(STATE, 3 + extra_pages))
        self.limits, self.window = limits, window
        memory = Memory(groups, Spacing(page_size=PAGE, least=PAGE, most=spacing))
        self.scheduler = Scheduler(memory, limits)
        self.tasks = []
        self.clients = [Client(), Client(), Client(), Client(size=1000)]
        self.next_stage = {}
        self.cells = {}

    @rule(data=st.data(), pages=st.sampled_from([2, 5, math.inf]), is_hard=st.booleans())
    def change_the_memory(self, data, pages, is_hard):
        supply = self.supplies[data.draw(st.sampled_from(sorted(self.supplies)))]
        supply.refuses_past, supply.has_room_for = (pages, math.inf) if is_hard else (99, pages)

    @rule(
        tokens=prompts,
        encoder_input=st.sampled_from([[1], [1, 1], [0] * 7]),
        salt=st.sampled_from([b"", b"", b"adapter"]),
        wants_all=st.booleans(),
        reuse_prefix=st.sampled_from([True, True, False]),
        keep=st.sampled_from([Keep.BRIEF, Keep.LONG]),
        divergence_points=st.sets(st.integers(0, 14), max_size=3),
        seed=st.integers(0, 1000),
        client=clients,
    )
    def add(self, tokens, encoder_input, wants_all, divergence_points, seed, client, **work):
        work = Work(
            tokens=tokens,
            wanted_from=0 if wants_all else len(tokens) - 1,
            encoder_input=encoder_input if ENCODER in self.kinds else [],
            divergence_points=sorted(at for at in divergence_points if at < len(tokens)),
            **work,
        )
        self.submit(Wanderer(work, seed, may_fork=True), client)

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
            self.spoil(step)
            self.scheduler.roster.abandon(step)

    @rule(steps_before=st.integers(0, 3))
    def fail_a_step(self, steps_before):
        """Not even its copies are made."""
        self.run_steps(steps_before)
        if (step := self.scheduler.next_step()) is None:
            return
        self.spoil(step)
        if culprit := self.scheduler.isolate_failure(step):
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
        assert step.routine != PREFILL or not any(piece.wanted for piece in step.pieces)
        if step.routine in (DECODER, PREFILL):
            assert total <= self.limits.step_tokens and len(step.pieces) <= self.limits.parallel
            assert sum(len(piece.wanted) for piece in step.pieces) <= self.limits.output_rows
        else:
            assert total <= self.limits.step_tokens or len(step.pieces) == 1

    def copy(self, step):
        self.seen["copies"] += len(step.copies)
        for kind, original, copy in step.copies:
            for offset in range(PAGE):
                self.cells[kind, copy, offset] = self.cells.get((kind, original, offset))

    def spoil(self, step):
        """Leave rubbish in all that the step was to write."""
        for index, (_, start, tokens, _) in enumerate(step.pieces):
            for group in self.groups if step.routine in (DECODER, PREFILL) else ():
                if group == STATE:
                    self.cells[STATE, step.page_tables[STATE][index][1]] = "half written"
                elif group != ENCODER and not step.copies:
                    for position in range(start, start + len(tokens)):
                        self.cells[self.cell(step, index, group, position)] = "half written"

    def cell(self, step, index, group, position):
        kind = self.groups[group].pool.kind
        page = step.page_tables[group][index][position // PAGE]
        assert page < self.supplies[kind].reserved
        return kind, page, position % PAGE

    def compute(self, step, index):
        """Do a backend's work for one piece, and return its wanted rows."""
        sequence, start, tokens, wanted = step.pieces[index]
        work = sequence.task.work
        if step.routine == STATES:
            return [entry(work, tokens, position) for position in wanted]

        cell = functools.partial(self.cell, step, index)
        encoded = [("encoded", tuple(work.encoder_input))] * len(work.encoder_input)
        if step.routine == ENCODER:
            assert tokens == work.encoder_input
            self.cells |= {cell(ENCODER, position): each for position, each in enumerate(encoded)}
            return []
        assert [self.cells[cell(ENCODER, at)] for at in range(len(encoded))] == encoded
        whole = sequence.task.tokens[sequence.branch][:start] + tokens
        first_seen = {DECODER: 0, WINDOW: max(0, start - self.window + 1)}
        for group in first_seen.keys() & self.groups:
            for position in range(first_seen[group], start):
                assert self.cells[cell(group, position)] == entry(work, whole, position)
            for position in range(start, len(whole)):
                self.cells[cell(group, position)] = entry(work, whole, position)
        if WINDOW in self.kinds:
            held = self.groups[WINDOW].held(sequence)
            assert len(held) * PAGE < self.window + self.limits.step_tokens + 3 * PAGE
            self.seen["freed pages"] += len(step.page_tables[WINDOW][index]) - len(held)
        if STATE in self.kinds:
            others = list(step.page_tables[STATE])
            read, written = others.pop(index)
            assert all(written not in pages for pages in others)
            assert max(read, written) < self.supplies[STATE].reserved
            assert len(self.groups[STATE].held(sequence)) <= 3
            assert start == 0 or self.cells[STATE, read] == entry(work, whole, start - 1)
            self.cells[STATE, written] = entry(work, whole, len(whole) - 1)
            self.seen["overwritten states"] += start > 0 and read == written
        self.seen["prefill steps"] += step.routine == PREFILL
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
            in_use[group.pool].update(*map(group.held, group.tables))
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
        self.seen["refusals"] += sum(supply.refusals for supply in self.supplies.values())
        self.seen["preemptions"] += self.scheduler.roster.preemptions
        self.seen["cached tokens"] += self.scheduler.roster.cached_tokens


@pytest.mark.parametrize(
    ("kinds", "own_events"),
    [
        ((DECODER,), {"prefill steps"}),
        ((ENCODER,), set()),
        ((WINDOW,), {"freed pages"}),
        ((STATE,), {"overwritten states"}),
        ((WINDOW, STATE, ENCODER), {"freed pages", "overwritten states"}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else "",
)
def test_every_task_gets_its_own_rows_and_finishes(kinds, own_events, monkeypatch):
    monkeypatch.setattr(scheduler_module, "_LEAST_PREFILL_ROWS", 4)
    machine = type("Machine", (Scheduling,), {"kinds": kinds, "seen": Counter()})

    # Runs without these events prove little, and Hypothesis does not promise to draw them.
    wanted = {"copies", "preemptions", "refusals", "cached tokens", *own_events}

    for number in range(5):
        rounds = settings(max_examples=100, stateful_step_count=30)
        run_state_machine_as_test(seed(number)(machine), settings=rounds)
        if set(+machine.seen) >= wanted:
            break

    assert set(+machine.seen) >= wanted
