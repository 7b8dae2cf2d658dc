"""Runs a routine one op at a time on a Torch device."""

from collections.abc import Sequence
from functools import partial

import attrs
import numpy as np
import torch
from torch import Tensor

from inferloom import Value, ops
from inferloom.backend import (
    Batch,
    Node,
    PageKind,
    Pages,
    Plan,
    Program,
    Readout,
    Result,
    Routine,
    Settings,
)
from inferloom.registry import discover
from inferloom_backend_kit import check_cache_types, stored_matrices
from inferloom_torch._cache import Cache
from inferloom_torch._device import free_bytes, open_device, running
from inferloom_torch._forward import ForwardPass
from inferloom_torch._matrices import KNOWN_TYPES, has_fast_halves, has_room_for_halves, load_matrix
from inferloom_torch._ops import Binder, Bound


@attrs.frozen
class _Instruction:
    node: Node
    run: Bound
    last_uses: tuple[Value, ...]


class TorchProgram(Program):
    def __init__(self, plan: Plan, settings: Settings):
        check_cache_types(plan, settings)
        self._device = device = open_device(settings.device)
        self.device = str(device)
        self._running = partial(running, device, settings.threads)
        self._cache = Cache(plan, settings, self.page_size, device)
        self._routines = plan.routines
        self._instructions: dict[str, list[_Instruction]] = {}
        stored = stored_matrices(plan, KNOWN_TYPES, discover().weight_types["F16"])
        with self._running("loading the weights"):
            as_halves = has_room_for_halves(stored.values(), device)
            is_exact = "f32" in (settings.key_type, settings.value_type)
            self._binder = Binder(
                device=device,
                matrices={
                    tensor: load_matrix(converted, device, as_halves=as_halves)
                    for tensor, converted in stored.items()
                },
                cache=self._cache,
                attends_in_halves=has_fast_halves(device) and not is_exact,
            )

    def run(self, routine: str, batch: Batch) -> Result:
        output = self._routines[routine].output
        with self._running(f"running a step of {len(batch.tokens):,} tokens"):
            if routine not in self._instructions:
                self._instructions[routine] = self._prepare(self._routines[routine])
            forward = ForwardPass(batch, self.page_size, self._device)
            live = _evaluate(self._instructions[routine], forward, bool(len(batch.output_rows)))
            if output is None:
                return Result()
            if output not in live:
                live[output] = torch.empty(
                    0, output.width, dtype=torch.float32, device=self._device
                )
            return _read_out(live[output], batch, forward)

    def reserve_pages(self, count: int) -> None:
        self._cache.pages["full"].reserve(count)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._cache.pages["full"].copy(pairs)

    def pages_of_kind(self, kind: PageKind) -> Pages:
        return self._cache.pages[kind]

    def free_memory(self) -> int | None:
        return free_bytes(self._device)

    def close(self) -> None:
        self._instructions.clear()
        self._routines = {}
        self._binder = attrs.evolve(self._binder, matrices={})
        self._cache.clear()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # or nothing but Torch could use that memory

    def _prepare(self, routine: Routine) -> list[_Instruction]:
        last_readers = {value: node for node in routine.nodes for value in node.inputs}
        return [
            _Instruction(
                node,
                self._binder.bind(node),
                tuple(x for x in {*node.inputs} - {routine.output} if last_readers[x] is node),
            )
            for node in routine.nodes
        ]


def _evaluate(
    instructions: list[_Instruction], forward: ForwardPass, has_output_rows: bool
) -> dict[Value, Tensor]:
    live: dict[Value, Tensor] = {}
    for instruction in instructions:
        node = instruction.node
        forward.check_abort()
        if not has_output_rows and isinstance(node.op, ops.SelectRows):
            break
        results = instruction.run(forward, *[live[value] for value in node.inputs])
        parts = [results] if isinstance(results, Tensor) else results
        live.update(zip(node.outputs, parts, strict=True))
        for value in instruction.last_uses:
            del live[value]
    return live


def _read_out(values: Tensor, batch: Batch, forward: ForwardPass) -> Result:
    if batch.readout is Readout.VALUES and not batch.top_k:
        return Result(values=values.contiguous().cpu().numpy())
    maxima, columns = values.max(dim=1)
    argmax = columns.masked_fill_(maxima.isnan(), -1).cpu().numpy().astype(np.int32)
    if batch.readout is Readout.ARGMAX:
        return Result(argmax=argmax)
    if batch.top_k:
        columns = _best_columns(values.masked_fill(values.isnan(), 0), batch.top_k)
        best = values.gather(1, columns).cpu().numpy()
        places = batch.whole_rows.tolist()
        whole_rows = values[places].cpu().numpy() if places else None
        return Result(
            values=best, columns=columns.int().cpu().numpy(), argmax=argmax, whole_rows=whole_rows
        )
    logprobs = values.log_softmax(dim=1).gather(1, forward.column("targets")[:, None])
    return Result(argmax=argmax, logprobs=logprobs[:, 0].cpu().numpy())


def _best_columns(values: Tensor, count: int) -> Tensor:
    """Torch's `topk` alone would take any of the values that tie for the last place."""
    least = values.topk(count, dim=1).values[:, -1:]
    above, tied = values > least, values == least
    kept = above | tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True))
    return kept.nonzero()[:, 1].view(len(values), count)
