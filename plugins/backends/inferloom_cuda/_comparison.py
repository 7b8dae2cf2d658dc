"""Compares each fast module with the plain ones on the GPU itself, before its first use there."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from inferloom import Graph, Tensor, Value, ops
from inferloom.arrays import Bytes, Floats
from inferloom.backend import Batch, Node, Plan, Routine, Settings, Slot
from inferloom.errors import BackendError
from inferloom.registry import discover
from inferloom_cuda._cache import PAGE_SIZE
from inferloom_cuda._device import device_index
from inferloom_cuda._formats import FALLBACK_TYPE, KNOWN_TYPES, vector_kernels
from inferloom_cuda._modules import Use, fast_modules
from inferloom_cuda._program import CudaProgram
from inferloom_cuda._sources import Module

# With so few, small trials take both the paths that split their work and those that do not.
_MULTIPROCESSORS = 4
_MATRIX_ROWS = 132
_SAMPLED_ROWS = 16
_TOKENS = 64
_PAGES_PER_SEQUENCE = 7

_log = logging.getLogger("inferloom.backend")
_passed: set[tuple[int, Module]] = set()


class _Trial(NamedTuple):
    plan: Plan
    steps: Sequence[Sequence[int]]
    """How many more tokens each sequence gets."""
    tolerance: float
    """On the length of a row's error, as a share of the row's."""
    key_type: str = "f16"
    value_type: str = "f16"
    top_k: int = 0


def approved_modules(plan: Plan, settings: Settings) -> frozenset[Module]:
    device, approved = device_index(settings.device), set()
    for module, use in fast_modules(plan, settings).items():
        if (device, module) not in _passed:
            if fault := _find_fault(module, _trial_of(module, use), settings):
                _log.warning(
                    "On cuda:%d, %s %s, so slower kernels take its place. Please report this with "
                    "the name of your GPU.",
                    *(device, _name_of(module), fault),
                )
                continue
            _passed.add((device, module))
        approved.add(module)
    return frozenset(approved)


def _find_fault(module: Module, trial: _Trial, settings: Settings) -> str | None:
    expected = _results(trial, settings, frozenset())
    try:
        found = _results(trial, settings, frozenset({module}))
    except BackendError:
        raise
    except Exception as error:  # NVRTC and the driver each have their own
        return f"cannot run ({type(error).__name__}: {error!s:.300})"
    for fast, plain in zip(found, expected, strict=True):
        errors, lengths = (np.linalg.norm(rows, axis=1) for rows in (fast - plain, plain))
        if not (errors <= trial.tolerance * lengths).all():
            return "disagrees with the plain kernels"
    return None


def _results(trial: _Trial, settings: Settings, approved: frozenset[Module]) -> list[Floats]:
    settings = Settings(
        device=settings.device, key_type=trial.key_type, value_type=trial.value_type
    )
    program = CudaProgram(trial.plan, settings, approved, multiprocessors=_MULTIPROCESSORS)
    results: list[Any] = []
    with contextlib.closing(program):
        program.reserve_pages(_PAGES_PER_SEQUENCE * len(trial.steps[0]))
        for routine in trial.plan.routines:
            lengths = np.zeros(len(trial.steps[0]), int)
            for counts in trial.steps:
                result = program.run(routine, _batch(lengths, counts, trial.top_k))
                results += (each for each in (result.values, result.columns) if each is not None)
                lengths += counts
    return results


def _batch(lengths: Any, counts: Sequence[int], top_k: int) -> Batch:
    positions = np.concatenate([a + np.arange(b) for a, b in zip(lengths, counts, strict=True)])
    pages = np.arange(len(counts) * _PAGES_PER_SEQUENCE)[::-1].reshape(len(counts), -1)
    arrays: dict[str, Any] = {
        "tokens": positions * 7 % _TOKENS,
        "positions": positions,
        "segments": np.zeros(len(positions)),
        "starts": np.cumsum([0, *counts]),
        "page_tables": pages,
        "source_tables": pages[:, :0],
        "source_lengths": np.zeros(len(counts)),
        "output_rows": np.arange(len(positions)),
    }
    contiguous: dict[str, Any] = {k: np.ascontiguousarray(v, np.int32) for k, v in arrays.items()}
    return Batch(**contiguous, top_k=top_k)


def _trial_of(module: Module, use: Use) -> _Trial:
    if use is None:
        return _Trial(_plan(_routine(_random_rows(Graph(), 5000))), [[3]], 0, top_k=40)
    if isinstance(use, Tensor):
        if module == vector_kernels(use.type.name):
            return _Trial(_products(use, 2304), [[1], [3]], 0.05)  # int8 inputs are coarse
        return _Trial(_products(use, 768), [[5], [33], [70]], 0.01)
    op, key_type, value_type = use
    sizes: dict[str, Any] = {"head_size": op.head_size, "value_size": op.value_head_size}
    usual = ops.Attention(heads=2, kv_heads=1, **sizes)
    slopes, sinks = np.array([[0.01, 0.1], [1, -1]], np.float32)
    unusual = attrs.evolve(usual, window=70, soft_cap=2.0, alibi_slopes=slopes, sinks=sinks)
    plan = _plan(_attention(usual), _attention(unusual), slots=(Slot(kv_heads=1, **sizes),))
    steps = [[_PAGES_PER_SEQUENCE * PAGE_SIZE - 20, 3], [1, 1]]
    return _Trial(plan, steps, 0.01, key_type, value_type)


def _products(matrix: Tensor, columns: int) -> Plan:
    gate, up = _sample(matrix, columns)

    g = Graph()
    weights = Tensor.from_array("norm", np.linspace(0.5, 2, columns))
    x = g.rms_norm(_random_rows(g, columns) * 3.0, weights, 1e-5)
    gated = g.relu(g.linear(x, gate)) * g.linear(x, up)

    g = Graph()
    stack = attrs.evolve(up, shape=(2, _MATRIX_ROWS // 2, columns))
    routing = g.route(_random_rows(g, 2), ops.Route(used=1))
    routed = g.expert_linear(_random_rows(g, columns), stack, routing)
    return _plan(_routine(gated), _routine(routed))


def _sample(matrix: Tensor, columns: int) -> list[Tensor]:
    """Two matrices of blocks drawn from the model's own, since most types cannot be written."""
    if matrix.type.name not in KNOWN_TYPES:
        matrix = matrix.converted(discover().weight_types[FALLBACK_TYPE])
    kind, rng = matrix.type, np.random.default_rng(0)
    # From all over it, since neighbours may all be zeros, or too small for float16.
    starts = rng.integers(matrix.row_count, size=_SAMPLED_ROWS).tolist()
    sampled = np.concatenate([matrix.read(start, start + 1).copy() for start in starts])
    blocks = sampled.reshape(-1, kind.block_bytes)
    drawn = rng.choice(blocks, (2, _MATRIX_ROWS, columns // kind.block_size))

    def tensor(rows: Bytes) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            return rows[start:stop]

        return Tensor(name="sample", shape=(_MATRIX_ROWS, columns), type=kind, read=read)

    return [*map(tensor, drawn.reshape(2, _MATRIX_ROWS, -1))]


def _attention(op: ops.Attention) -> Routine:
    g = Graph()
    frequencies = np.geomspace(1, 0.01, op.head_size // 2, dtype=np.float32)
    rope = ops.Rope(head_size=op.head_size, frequencies=frequencies, pairing="halves")
    q, k = (g.rope(_random_rows(g, heads * op.head_size), rope) for heads in (op.heads, 1))
    v = _random_rows(g, op.value_head_size)
    out = g.attention(q, k, v, op)
    g.nodes[-1:] = [
        Node(op=ops.Store(slot=0), inputs=(k, v), outputs=()),
        Node(op=ops.CachedAttention(slot=0, attention=op), inputs=(q,), outputs=(out,)),
    ]
    return _routine(out)


def _random_rows(g: Graph, width: int) -> Value:
    rows = np.random.default_rng(len(g.nodes)).standard_normal((_TOKENS, width))
    return g.lookup(g.tokens, Tensor.from_array("rows", rows))


def _routine(output: Value) -> Routine:
    selected = attrs.evolve(output)
    select = Node(op=ops.SelectRows(), inputs=(output,), outputs=(selected,))
    return Routine(nodes=(*output.graph.nodes, select), output=selected)


def _plan(*routines: Routine, slots: tuple[Slot, ...] = ()) -> Plan:
    return Plan(routines={str(index): each for index, each in enumerate(routines)}, slots=slots)


def _name_of(module: Module) -> str:
    macros = dict(module.macros)
    if "HEAD_SIZE" in macros:
        return f"{module.file} for heads of {macros['HEAD_SIZE']}"
    return f"{module.file} for {macros['FORMAT']}" if "FORMAT" in macros else module.file
