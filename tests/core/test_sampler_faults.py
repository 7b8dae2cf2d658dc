"""Whatever a sampler plugin does wrong is a `PluginError` that names it, for that request alone."""

import asyncio
import sys

import pytest

import inferloom
from inferloom.errors import BackendError, InvalidInput, PluginError

BAD, GOOD = [7, 7], [1, 2]


def raising(error):
    def fault(*arguments):
        raise error

    return fault


def spoil(logits):
    logits.values[3] = float("nan")


class Faulty:
    """A sampler whose `method` is replaced by `fault`, for the prompt `BAD` only."""

    def __init__(self, method, fault):
        self.method, self.fault = method, fault

    def create(self, options, context):
        if context.prompt[-1] != BAD[-1]:
            return None
        if self.method == "create":
            self.fault()
        return type("Broken", (inferloom.Sampler,), {self.method: staticmethod(self.fault)})()

    @inferloom.hookimpl
    def inferloom_samplers(self):
        return [inferloom.SamplerKind(name="faulty", options=(), create=self.create, order=50)]


@pytest.fixture
def faulty(load, watch):
    return lambda method, fault: load(plugins=[watch, Faulty(method, fault)])


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        *(
            (method, raising(KeyError("lost")), "KeyError")
            for method in ("create", "apply", "accept", "forced_tokens", "parser")
        ),
        ("apply", raising(StopIteration()), "StopIteration"),
        ("accept", lambda token: sys.exit(3), "SystemExit"),
        ("apply", spoil, "NaN"),
        ("forced_tokens", lambda: [10**6], "ids run from 0"),
        ("forced_tokens", lambda: ["a"], "TypeError"),
    ],
)
def test_a_fault_fails_its_own_prompt_in_every_kind_of_call(faulty, method, fault, message):
    model, options = faulty(method, fault), {"max_tokens": 3, "seed": 1, "ignore_eos": True}
    named = f"The sampler 'faulty' .*{message}"

    with pytest.raises(PluginError, match=named):
        list(model.stream(BAD, **options))
    with pytest.raises(PluginError, match=named):
        asyncio.run(asyncio.wait_for(model.agenerate(BAD, **options), 60))
    before, failed, after = model.generate_each([GOOD, BAD, GOOD], errors="return", **options)

    assert isinstance(failed.error, PluginError)
    assert before.tokens == after.tokens == model.generate(GOOD, **options).tokens


@pytest.mark.parametrize("fork", [raising(KeyError("lost")), lambda: None])
def test_a_fault_in_fork_is_named(faulty, fork):
    with pytest.raises(PluginError, match="The sampler 'faulty'"):
        faulty("fork", fork).generate(BAD, max_tokens=3, beams=2)


@pytest.mark.parametrize(
    ("error", "expected"),
    [(InvalidInput("No sevens."), InvalidInput), (MemoryError("no room"), BackendError)],
)
def test_a_refusal_or_a_lack_of_memory_is_not_the_plugins_fault(faulty, error, expected):
    with pytest.raises(expected, match=str(error)):
        faulty("apply", raising(error)).generate(BAD, max_tokens=3)
