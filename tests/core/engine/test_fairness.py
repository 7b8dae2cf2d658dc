"""How long requests wait for each other, and how much is computed twice, counted in tokens."""

import random
from collections import Counter

import pytest

from inferloom._engine.fairness import Client
from inferloom._engine.groups import EncoderOutput, FullAttention
from inferloom._engine.memory import Memory
from inferloom._engine.pages import PagePool
from inferloom._engine.scheduler import Limits, Scheduler
from inferloom._engine.task import Continue, Finish, Fork, Output, Task, Work
from inferloom._graph.planning import DECODER, ENCODER, STATES
from support.page_supply import CountingSupply

STEP, STAGES = 512, 16


class Answers(Task):
    """`n` answers of `length` tokens."""

    def __init__(self, prompt, length, n=1, **work):
        work = {"wanted_from": len(prompt) - 1, "reuse_prefix": True, "branch_count": n, **work}
        super().__init__(Work(tokens=prompt, **work))
        self.n, self.stop = n, len(prompt) + length

    def consume(self, output):
        keep = output.position + 1
        branches = range(self.n) if keep == len(self.work.tokens) else [output.branch]
        forks = [Fork(0, branch) for branch in branches[1:]]
        is_over = keep + 1 >= self.stop
        return forks + [Finish(b) if is_over else Continue(b, keep, [b]) for b in branches]

    def outcome(self):
        return None


class Beams(Answers):
    """Each round, every beam goes on from one of the two best of the round before."""

    def __init__(self, prompt, length, width, **work):
        super().__init__(prompt, length, width, **work)
        self.live, self.reported, self.draw = [0], 0, random.Random(0)

    def consume(self, output):
        self.reported += 1
        if self.reported < len(self.live):
            return []
        keep, parents, self.reported = output.position + 1, self.live, 0
        count = self.n if keep + 1 < self.stop else 0
        self.live = [max(parents) + 1 + place for place in range(count)]
        forks = [Fork(self.draw.choice(parents[:2]), branch) for branch in self.live]
        return forks + [Continue(b, keep, [b]) for b in self.live] + list(map(Finish, parents))


def prompt(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(1000), k=length)


def embedding(length):
    return Answers(prompt(length), 0, routine=STATES, reuse_prefix=False)


class Simulation:
    def __init__(self, pages=10_000, parallel=64, with_encoder=False):
        pool = PagePool(page_size=32, limit=pages, supply=CountingSupply(pages, 2 * pages))
        groups = {DECODER: FullAttention(pool)}
        if with_encoder:
            groups[ENCODER] = EncoderOutput(pool)
        limits = Limits(
            step_tokens=STEP, output_rows=300, parallel=parallel, stage_counts={STATES: STAGES}
        )
        self.scheduler = Scheduler(Memory(groups), limits)
        self.computed, self.steps = Counter(), 0

    def submit(self, tasks):
        client = Client()
        for task in tasks:
            self.scheduler.add(task, client)
        return client

    def step(self):
        step = self.scheduler.next_step()
        self.steps += 1
        self.scheduler.mark_computed(step)
        for sequence, _, tokens, wanted in step.pieces:
            self.computed[sequence.client] += len(tokens) / (STAGES if step.stage else 1)
            if wanted and not step.is_partial:
                output = Output(sequence.branch, wanted.start, None, 0, 1)
                self.scheduler.apply(sequence.task, sequence.task.consume(output))

    def finish(self, tasks=None):
        tasks = list(self.scheduler.tasks) if tasks is None else tasks
        while any(task in self.scheduler.tasks for task in reversed(tasks)):
            self.step()
        return self.computed.total()


every_kind_of_prompt = pytest.mark.parametrize(
    "work",
    [{}, {"reuse_prefix": False}, {"encoder_input": prompt(100)}],
    ids=["cached", "not cached", "encoded"],
)
LARGE = {
    "n=64": lambda: [Answers(prompt(30), 100, n=64)],
    "beams=64": lambda: [Beams(prompt(30), 60, width=64)],
    "a list of prompts": lambda: [Answers(prompt(30, seed), 40) for seed in range(200)],
    "a long prompt": lambda: [Answers(prompt(16_000), 1)],
    "a long embedding": lambda: [embedding(8192)],
    "a list of 2,048 texts": lambda: [embedding(20) for _ in range(2048)],
    "a list of long texts": lambda: [embedding(500) for _ in range(20)],
}
SMALL = {"a chat": lambda: Answers(prompt(31), 10), "an embedding": lambda: embedding(12)}


@pytest.mark.parametrize("small", SMALL)
@pytest.mark.parametrize("large", LARGE)
def test_a_small_request_waits_for_little_of_a_large_one(large, small):
    simulation, task = Simulation(), SMALL[small]()
    neighbour = simulation.submit(LARGE[large]())
    for _ in range(3):
        simulation.step()
    before = simulation.computed[neighbour]

    simulation.submit([task])
    simulation.finish([task])
    waited = simulation.computed[neighbour] - before

    assert simulation.scheduler.tasks, "the neighbour is still running"
    assert waited <= 1.1 * STEP
    assert waited <= simulation.finish() / 10


@pytest.mark.parametrize("large", LARGE)
def test_a_large_request_advances_beside_an_endless_supply_of_small_ones(large):
    simulation = Simulation()
    neighbour = simulation.submit(LARGE[large]())

    for _ in range(20):
        simulation.submit([task := SMALL["a chat"]()])
        simulation.finish([task])

    assert simulation.computed[neighbour] > simulation.computed.total() / 2


@pytest.mark.parametrize("first", LARGE)
def test_large_requests_share_what_small_ones_leave(first):
    simulation = Simulation()
    neighbours = [simulation.submit(LARGE[name]()) for name in (first, "a list of 2,048 texts")]

    for _ in range(20):
        simulation.submit([task := SMALL["a chat"]()])
        simulation.finish([task])

    assert all(simulation.computed[each] > simulation.computed.total() / 4 for each in neighbours)


def test_a_long_text_gets_its_turns_among_short_ones_that_keep_coming():
    simulation, long = Simulation(), embedding(700)
    simulation.submit([long])

    while long in simulation.scheduler.tasks:
        simulation.submit([embedding(20)])
        simulation.step()
        assert simulation.steps < 4 * STAGES


def test_beams_go_on_in_a_tight_cache_beside_chats_that_keep_coming():
    simulation, beams = Simulation(pages=16, parallel=4), Beams(prompt(100), 60, width=12)
    simulation.submit([beams])

    while beams in simulation.scheduler.tasks:
        if len(simulation.scheduler.tasks) < 4:
            simulation.submit([Answers(prompt(20, simulation.steps), 10)])
        simulation.step()
        assert simulation.steps < 2 * 12 * 60


def test_a_small_list_runs_as_a_batch_beside_many_answers():
    simulation, tasks = Simulation(), [Answers(prompt(10, seed), 20) for seed in range(8)]
    simulation.submit(LARGE["n=64"]())
    simulation.step()

    simulation.submit(tasks)
    simulation.finish(tasks)

    assert simulation.steps == 1 + 20


def test_a_list_holds_no_more_than_the_seats_and_one_prompts_answers():
    simulation = Simulation()
    simulation.submit([Answers(prompt(5, seed), 3, n=128) for seed in range(8)])

    while simulation.scheduler.tasks:
        simulation.step()
        assert len(simulation.scheduler.roster.admitted) < 64 + 128


def test_a_small_request_gets_in_when_a_large_one_has_filled_the_cache():
    simulation, task = Simulation(pages=40), SMALL["a chat"]()
    simulation.submit([Answers(prompt(30), 300, n=64)])
    for _ in range(40):
        simulation.step()

    simulation.submit([task])
    simulation.finish([task])

    assert simulation.steps == 40 + 10


def test_a_conversation_is_small_if_the_prefix_cache_has_most_of_it():
    simulation, history = Simulation(), prompt(4000)
    simulation.submit([Answers(history, 1)])
    simulation.finish()
    neighbour = simulation.submit([Answers(prompt(8000), 1)])
    simulation.step()

    simulation.submit([task := Answers(history + prompt(20), 10)])
    simulation.finish([task])

    assert simulation.computed[neighbour] <= 2 * STEP


def test_equal_users_batch_as_one_list_does_and_share_their_system_prompt():
    def questions():
        return [Answers(prompt(2048) + prompt(40, seed), 50) for seed in range(8)]

    together, apart = Simulation(), Simulation()
    together.submit(questions())
    for task in questions():
        apart.submit([task])

    assert apart.finish() == together.finish() < 2048 + 8 * (40 + 50)
    assert apart.steps == together.steps


def test_two_large_requests_take_turns():
    simulation = Simulation()
    clients = [simulation.submit([embedding(20) for _ in range(500)]) for _ in range(2)]
    for _ in range(10):
        simulation.step()

    assert simulation.computed[clients[0]] == simulation.computed[clients[1]]


@every_kind_of_prompt
@pytest.mark.parametrize("as_one_list", [True, False])
@pytest.mark.parametrize("pages", [24, 32, 64])
def test_beams_in_a_tight_cache_compute_little_twice(pages, as_one_list, work):
    def tokens_computed(pages):
        simulation = Simulation(pages, with_encoder="encoder_input" in work)
        tasks = [Beams(prompt(100, seed), 120, width=8, **work) for seed in range(6)]
        for call in [tasks] if as_one_list else [[task] for task in tasks]:
            simulation.submit(call)
        return simulation.finish(), simulation.scheduler.roster.preemptions

    (tight, preemptions), (roomy, _) = tokens_computed(pages), tokens_computed(10_000)

    assert preemptions > 0
    assert tight <= 1.5 * roomy


@every_kind_of_prompt
def test_beams_that_never_fit_together_recompute_only_where_they_differ(work):
    tight, roomy = (Simulation(n, with_encoder="encoder_input" in work) for n in (16, 10_000))
    for simulation in (tight, roomy):
        simulation.submit([Beams(prompt(100), 120, width=16, **work)])

    assert tight.finish() <= 1.5 * roomy.finish()
    assert tight.scheduler.roster.preemptions > 100
