"""Plays one script on a backend and on the reference, and compares what comes back."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from inferloom._graph.architecture import Outputs
from inferloom._graph.builder import Graph, Value
from inferloom._graph.features import MissingFeature
from inferloom._graph.planning import STATES, make_plan
from inferloom.arrays import Floats, Ints
from inferloom.backend import Backend, Plan, Settings
from inferloom.errors import BackendError
from inferloom.registry import Registry
from inferloom.tensor import Tensor
from inferloom.testing._driver import Driver, Pieces

REFERENCE = "numpy"

# Each tolerance bounds the length of a row's error, as a share of the length of the row.
FLOAT32 = 2e-5
"""Sums in another order, and another library's `exp`."""
SIXTEEN_BITS = 6e-3
"""Activations rounded to 16 bits for a 16-bit matrix; keys and values kept as float16."""
EIGHT_BITS = 2.5e-2
"""Activations rounded to int8 for a quantized matrix; keys and values kept as `q8_0`."""

INPUT_ROWS = 101
"""Tokens run from 0 up to this."""

ROW_COUNTS = (1, 3, 8, 9, 70, 2, 33)
"""Both sides of the usual tiles, in an order that makes buffers grow and then serve less."""

LONG_STEP = (130,)
"""Enough rows that a backend may hand its products to a library."""

Script: TypeAlias = Callable[[Driver], Iterable[Floats]]


class Trial:
    """A backend under test, and the seeded randomness of one case."""

    def __init__(
        self, backend: str | Backend, registry: Registry, *, device: str | None, threads: int
    ):
        if isinstance(backend, str):
            backend = registry.backends.require(backend, BackendError)
        if reason := backend.unavailable():
            raise BackendError(reason)
        self.backend = backend
        self.reference = registry.backends.require(REFERENCE, BackendError)
        self.registry = registry
        self.rng = np.random.default_rng(0)
        self._settings = Settings(threads=threads, device=device)

    def normal(self, *shape: int, scale: float = 1.0) -> Floats:
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def tokens(self, count: int, limit: int = INPUT_ROWS) -> Ints:
        return self.rng.integers(limit, size=count, dtype=np.int32)

    def steps(self, *counts: dict[str, int]) -> list[dict[str, Any]]:
        """For each step, that many random tokens for each sequence."""
        return [{name: self.tokens(count) for name, count in step.items()} for step in counts]

    def random_input(self, graph: Graph, width: int, scale: float = 1.0) -> Value:
        return given(graph, self.normal(INPUT_ROWS, width, scale=scale))

    @contextlib.contextmanager
    def drive(self, graph: Graph, outputs: Outputs, **cache_types: Any) -> Iterator[Driver]:
        """Compile for the backend under test."""
        settings = attrs.evolve(self._settings, **cache_types)
        plan = make_plan(graph, outputs, self.backend, self.registry.kernels.claims())
        with _driving(self.backend, plan, settings) as driver:
            yield driver

    def compare(
        self, graph: Graph, outputs: Outputs, script: Script, tolerance: float, **cache_types: str
    ) -> None:
        """The reference always keeps its cache in float32."""
        exact = Settings(threads=1, key_type="f32", value_type="f32")
        with _driving(self.reference, make_plan(graph, outputs, self.reference), exact) as driver:
            expected = [np.array(values) for values in script(driver)]
        with self.drive(graph, outputs, **cache_types) as driver:
            # Nothing is copied, so a result that a later step overwrites is caught.
            actual = list(script(driver))
        for step, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_close(found, wanted, tolerance, f"Result {step}")

    def compare_rows(
        self, value: Value, tolerance: float = FLOAT32, counts: Iterable[int] = ROW_COUNTS
    ) -> None:
        """Compare a value that needs no cache, in steps of several sizes."""
        steps = [{"only": self.tokens(count)} for count in counts]
        self.compare(value.graph, as_states(value), each_step(STATES, steps), tolerance)


Check: TypeAlias = Callable[[Trial], None]


@attrs.frozen
class Needing:
    """A check of something that a backend gets to see only if it declares `feature`."""

    feature: str
    check: Check

    def __call__(self, trial: Trial) -> None:
        with contextlib.suppress(MissingFeature):  # a refusal by name is the right answer too
            self.check(trial)


def each_step(routine: str, steps: Sequence[Pieces]) -> Script:
    """The script that runs the steps in order, and reads out every row."""
    return lambda driver: [driver.values(routine, step) for step in steps]


def given(graph: Graph, rows: Floats) -> Value:
    """The value whose row for token `t` is `rows[t]`."""
    return graph.lookup(graph.tokens, Tensor.from_array("input", rows))


def as_states(value: Value) -> Outputs:
    return Outputs(context_length=1 << 20, states=value)


def as_logits(value: Value) -> Outputs:
    return Outputs(context_length=1 << 20, logits=value)


def assert_close(
    actual: Floats, expected: Floats, tolerance: float, label: str, *, least_length: float = 0.0
) -> None:
    if actual.shape != expected.shape or actual.dtype != np.float32:
        raise AssertionError(
            f"{label} is {actual.dtype} {actual.shape}; float32 {expected.shape} was expected."
        )
    errors = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    lengths = np.maximum(np.linalg.norm(expected.astype(np.float64), axis=-1), least_length)
    wrong = np.flatnonzero(~(errors <= tolerance * lengths))
    if len(wrong):
        row = wrong[0]
        column = np.argmax(np.abs(actual[row] - expected[row]))
        raise AssertionError(
            f"{label} {actual.shape} has {len(wrong)} wrong rows. Row {row} is off by "
            f"{errors[row]:.3g} in a length of {lengths[row]:.3g}, where a share of {tolerance} is "
            f"allowed; its column {column} is {actual[row, column]}, not {expected[row, column]}."
        )


@contextlib.contextmanager
def _driving(backend: Backend, plan: Plan, settings: Settings) -> Iterator[Driver]:
    with contextlib.closing(backend.compile(plan, settings)) as program:
        yield Driver(program, plan)
