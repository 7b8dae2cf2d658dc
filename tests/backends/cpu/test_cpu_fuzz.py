"""A spoiled call is refused or runs within its memory; `make fuzz` watches that."""

import contextlib
import itertools
from functools import partial
from unittest import mock

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferloom import Graph, Outputs, Tensor, ops
from inferloom._graph.planning import DECODER, ENCODER, STATES, make_plan
from inferloom.backend import Readout, Settings
from inferloom.errors import BackendError, InvalidInput
from inferloom.registry import discover
from inferloom.sources import build_graph, open_checkpoint
from inferloom.testing._driver import Driver
from inferloom_cpu import _native
from support.fuzzing import fuzz
from support.tiny_models import tiny_llama, tiny_t5

SEQUENCES = {"a": list(range(35)), "b": [5]}
ARRAYS = [
    *("tokens", "positions", "segments", "starts", "output_rows", "targets"),
    *("page_tables", "window_tables", "state_pages", "source_tables", "source_lengths"),
]
PAGE_CALLS = ["reserve_pages", "copy_page", "read_page", "write_page"]

numbers = st.integers(-2, 130) | st.sampled_from([256, 4096, 2**31 - 1, -(2**31)])
places = st.integers(0, 10_000)


def model(make, quantize=None):
    checkpoint = open_checkpoint(make(layers=1), discover(), quantize=quantize)
    return build_graph(checkpoint, discover())


def block(build):
    """A model of one block, which `build` makes from embeddings and a source of weights."""
    g, rng = Graph(), np.random.default_rng(0)

    def weights(*shape):
        return Tensor.from_array("w", rng.standard_normal(shape) / shape[-1])

    value = build(g, g.lookup(g.tokens, weights(40, 64)), weights)
    return g, Outputs(context_length=256, logits=value, states=value)


def experts(g, x, weights):
    routing = g.route(g.linear(x, weights(6, 64)), ops.Route(used=2, groups=3, groups_used=2))
    up = weights(6, 32, 64).converted(discover().weight_types["Q8_0"])
    return g.expert_linear(
        g.expert_linear(x, up, routing), weights(6, 20, 32), routing, summed=True
    )


def recurrence(g, x, weights):
    q, k, v, decay, rate = g.split(g.convolve(x, weights(64, 5)), [10, 10, 40, 2, 2])
    scan = ops.Scan(heads=2, key_heads=1, key_size=10, value_size=20, is_delta=True)
    return g.scan(q, k, v, g.softplus(decay) * -1, g.exp(rate), scan)


def windows_and_latents(g, x, weights):
    k, v, _ = g.split(x, [32, 20, 12])
    heads = {"heads": 2, "kv_heads": 1, "head_size": 32, "value_size": 20}
    windowed = g.attention(x, k, v, ops.Attention(**heads, window=9))
    return windowed + g.attention(x, k, None, ops.Attention(**heads, is_latent=True))


MODELS = {
    "llama": partial(model, tiny_llama, "Q8_0"),
    "t5": partial(model, tiny_t5),
    **{each.__name__: partial(block, each) for each in (experts, recurrence, windows_and_latents)},
}


@pytest.fixture(scope="module", params=MODELS)
def plan(request):
    return make_plan(*MODELS[request.param]())


@contextlib.contextmanager
def driver_of(plan):
    with contextlib.closing(
        discover().backends["cpu"].compile(plan, Settings(threads=2))
    ) as program:
        yield Driver(program, plan)


def with_numbers(value, change):
    if isinstance(value, list | tuple):
        return type(value)(with_numbers(item, change) for item in value)
    return change(value) if isinstance(value, int) else value


def decode(driver, plan):
    if ENCODER in plan.routines:
        driver.step(ENCODER, SEQUENCES)
    return driver.values(DECODER, SEQUENCES)


@fuzz(60)
@given(
    name=st.sampled_from(ARRAYS),
    place=places,
    number=st.none() | numbers,
    readout=st.sampled_from(Readout),
)
def test_a_spoiled_batch_leaves_the_program_sound(plan, name, place, number, readout):
    with driver_of(plan) as driver:
        expected = driver.values(STATES, SEQUENCES)
        run = driver.program.run

        def spoiled(routine, batch):
            batch = attrs.evolve(batch, readout=readout, targets=np.zeros_like(batch.output_rows))
            array = getattr(batch, name).flatten()
            if number is None:
                array = array[: place % (len(array) + 1)].copy()
            elif len(array):
                array[place % len(array)] = number
            return run(routine, attrs.evolve(batch, **{name: array}))

        if ENCODER in plan.routines:
            driver.step(ENCODER, SEQUENCES)
        with mock.patch.object(driver.program, "run", spoiled), contextlib.suppress(InvalidInput):
            driver.step(DECODER, SEQUENCES)

        np.testing.assert_array_equal(driver.values(STATES, SEQUENCES), expected)


@fuzz(60)
@given(
    name=st.sampled_from(["create", "fill", "run", *PAGE_CALLS]),
    call=st.integers(0, 3),
    place=places,
    number=st.integers(-2, 130) | st.sampled_from([-(2**31), 2**31]),
)
def test_a_spoiled_argument_leaves_other_programs_sound(plan, name, call, place, number):
    function, calls = getattr(_native, name), itertools.count()

    def spoiled(*arguments):
        if next(calls) != call % {"create": 1, "run": 1 + (ENCODER in plan.routines)}.get(name, 4):
            return function(*arguments)
        count, seen = itertools.count(), itertools.count()
        with_numbers(arguments, lambda old: next(count))
        chosen = place % next(count)
        return function(
            *with_numbers(arguments, lambda old: number if next(seen) == chosen else old)
        )

    with driver_of(plan) as other:
        expected = other.values(STATES, SEQUENCES)
        refusals = contextlib.suppress(ValueError, OverflowError, BackendError, InvalidInput)
        with mock.patch.object(_native, name, spoiled), refusals, driver_of(plan) as driver:
            decode(driver, plan)
            pages = driver.program.pages_of_kind("state" if plan.states else "full")
            for source, destination in [(0, 1), (1, 0), (2, 2), (0, 2)]:
                pages.copy([(source, destination)])
                pages.write(destination, pages.read(source))

        np.testing.assert_array_equal(other.values(STATES, SEQUENCES), expected)


@fuzz(60)
@given(section=st.integers(0, 9), which=places, field=places, part=places, number=numbers)
def test_a_spoiled_instruction_leaves_the_weights_alone(plan, section, which, field, part, number):
    add_section, sections = _native.add_section, itertools.count()

    def spoiled(machine, on_outputs, block_rows, phases):
        if next(sections) == section:
            instructions = [instruction for phase in phases for instruction in phase]
            fields = instructions[which % len(instructions)]
            name = sorted(fields)[field % len(fields)]
            if isinstance(value := fields[name], tuple):
                at = part % len(value)
                fields[name] = (*value[:at], number, *value[at + 1 :])
            else:
                fields[name] = (
                    value[: part % len(value)] if isinstance(value, np.ndarray) else number
                )
        return add_section(machine, on_outputs, block_rows, phases)

    with driver_of(plan) as spare, mock.patch.object(_native, "add_section", wraps=add_section):
        decode(spare, plan)
        section %= _native.add_section.call_count

    with driver_of(plan) as driver:
        expected = driver.values(STATES, SEQUENCES)
        refusals = contextlib.suppress(ValueError, TypeError, BackendError)
        with mock.patch.object(_native, "add_section", spoiled), refusals:
            decode(driver, plan)

        np.testing.assert_array_equal(driver.values(STATES, SEQUENCES), expected)
