"""Runs stages on a backend, over windows of tokens whose values wait on the host in between."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from inferloom import Checkpoint, Graph, Outputs, Tensor, Value, ops
from inferloom.arrays import Floats, Ints
from inferloom.backend import Batch, Node, Plan, Program, Routine, Settings
from inferloom.registry import Registry
from inferloom.sources import build_graph
from inferloom_calibration._stages import Stage, cut_into_stages, main_output

Values: TypeAlias = dict[Value, Floats]
"""What is live for one window."""


@attrs.frozen(kw_only=True)
class Host:
    registry: Registry
    threads: int

    @property
    def backend(self) -> str:
        return "numpy" if self.registry.backends["cpu"].unavailable() else "cpu"


class StagedModel:
    def __init__(self, checkpoint: Checkpoint, host: Host):
        self._host = host
        self._graph, self.outputs = build_graph(checkpoint, host.registry)
        self.stages = cut_into_stages(self._graph, self.outputs)
        self.result = main_output(self.outputs)

    @contextlib.contextmanager
    def loaded(self, stages: Sequence[Stage], length: int) -> Iterator["Loaded"]:
        """With the weights that their matrices have now, for windows of up to `length` tokens."""
        loaded = Loaded(self.outputs)
        rows = Tensor.from_array("rows", np.zeros((length, 1)))
        routines = {str(id(each)): loaded.routine(each, self._graph, rows) for each in stages}
        backend = self._host.registry.backends[self._host.backend]
        settings = Settings(threads=self._host.threads, key_type="f32", value_type="f32")
        loaded.program = backend.compile(Plan(routines=routines, slots=()), settings)
        with contextlib.closing(loaded.program):
            yield loaded

    def results(self, windows: Sequence[Ints]) -> list[Floats]:
        """The main output for each window, with one stage's weights in memory at a time."""
        values: list[Values] = [{} for _ in windows]
        for stage in self.stages:
            self.advance(stage, windows, values)
        return [each[self.result] for each in values]

    def advance(self, stage: Stage, windows: Sequence[Ints], values: list[Values]) -> None:
        with self.loaded([stage], max(map(len, windows))) as loaded:
            for index, window in enumerate(windows):
                values[index] = loaded.run(stage, window, values[index])


class Loaded:
    program: Program

    def __init__(self, outputs: Outputs):
        self._start_token = outputs.decoder_start_token
        self._values: Values = {}

    def routine(self, stage: Stage, graph: Graph, rows: Tensor) -> Routine:
        """Host ops bring its values in and out. The first takes its row count from a lookup."""
        counted = attrs.evolve(graph.positions, is_ids=False)
        nodes = [node for node in graph.nodes if isinstance(node.op, ops.Input)]

        def on_host(
            compute: Callable[..., Any], inputs: Sequence[Value], outputs: Sequence[Value]
        ) -> None:
            op = ops.Custom(op=ops.Op(name="calibration", compute=compute), settings={})
            nodes.append(Node(op=op, inputs=tuple(inputs), outputs=tuple(outputs)))

        def give(*arrays: Floats) -> tuple[()]:
            self._values.update(zip(stage.given, arrays, strict=True))
            return ()

        if stage.taken:
            nodes.append(
                Node(op=ops.Lookup(table=rows), inputs=(graph.positions,), outputs=(counted,))
            )
            on_host(lambda _: tuple(self._values[x] for x in stage.taken), [counted], stage.taken)
        nodes += stage.nodes
        if stage.given:
            on_host(give, stage.given, [])
        return Routine(nodes=tuple(nodes), output=None)

    def run(self, stage: Stage, window: Ints, values: Values) -> Values:
        """What is live after the stage. `values` stays as it is."""
        self._values = dict(values)
        segments, none = np.zeros_like(window), np.zeros((1, 0), np.int32)
        if self._start_token is not None:
            segments[0], segments[1:] = self._start_token, window[:-1]
        batch = Batch(
            tokens=window,
            positions=np.arange(len(window), dtype=np.int32),
            segments=segments,
            starts=np.array([0, len(window)], np.int32),
            page_tables=none,
            source_tables=none,
            source_lengths=np.zeros(1, np.int32),
            output_rows=none[0],
        )
        self.program.run(str(id(stage)), batch)
        self.program.pause_threads()
        return {value: array for value, array in self._values.items() if value in stage.live}
