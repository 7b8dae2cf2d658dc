"""A spoiled call is refused or runs within its memory; `make fuzz` watches that."""

import contextlib
import itertools
from unittest import mock

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
ARRAYS = "tokens positions segments starts page_tables source_tables source_lengths output_rows"

numbers = st.integers(-2, 130) | st.sampled_from([256, 4096, 2**31 - 1, -(2**31)])
places = st.integers(0, 10_000)


@pytest.fixture(scope="module", params=[(tiny_llama, "Q8_0"), (tiny_t5, None)], ids=["llama", "t5"])
def plan(request):
    make, quantize = request.param
    checkpoint = open_checkpoint(make(layers=1), discover(), quantize=quantize)
    return make_plan(*build_graph(checkpoint, discover()))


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
    name=st.sampled_from([*ARRAYS.split(), "targets"]),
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
    name=st.sampled_from(["create", "fill", "run", "reserve_pages", "copy_page"]),
    call=st.integers(0, 3),
    place=places,
    number=st.integers(-2, 130) | st.sampled_from([-(2**31), 2**31]),
)
def test_a_spoiled_argument_leaves_other_programs_sound(plan, name, call, place, number):
    function, calls = getattr(_native, name), itertools.count()

    def spoiled(*arguments):
        if next(calls) != call % (1 if name == "create" else 4):
            return function(*arguments)
        count, seen = itertools.count(), itertools.count()
        with_numbers(arguments, lambda old: next(count))
        chosen = place % next(count)
        return function(
            *with_numbers(arguments, lambda old: number if next(seen) == chosen else old)
        )

    with driver_of(plan) as other:
        expected = other.values(STATES, SEQUENCES)
        refusals = contextlib.suppress(ValueError, OverflowError, BackendError)
        with mock.patch.object(_native, name, spoiled), refusals, driver_of(plan) as driver:
            decode(driver, plan)
            driver.program.copy_pages([(0, 1), (1, 0), (2, 2), (0, 2)])

        np.testing.assert_array_equal(other.values(STATES, SEQUENCES), expected)


@fuzz(60)
@given(section=st.integers(0, 8), which=places, field=places, part=places, number=numbers)
def test_a_spoiled_instruction_leaves_the_weights_alone(plan, section, which, field, part, number):
    add_section, sections = _native.add_section, itertools.count()

    def spoiled(machine, on_outputs, block_rows, stages):
        if next(sections) == section:
            instructions = [instruction for stage in stages for instruction in stage]
            fields = instructions[which % len(instructions)]
            name = sorted(fields)[field % len(fields)]
            if isinstance(value := fields[name], tuple):
                at = part % len(value)
                fields[name] = (*value[:at], number, *value[at + 1 :])
            else:
                fields[name] = (
                    value[: part % len(value)] if isinstance(value, np.ndarray) else number
                )
        return add_section(machine, on_outputs, block_rows, stages)

    with driver_of(plan) as driver:
        expected = driver.values(STATES, SEQUENCES)
        refusals = contextlib.suppress(ValueError, TypeError, BackendError)
        with mock.patch.object(_native, "add_section", spoiled), refusals:
            decode(driver, plan)

        np.testing.assert_array_equal(driver.values(STATES, SEQUENCES), expected)
