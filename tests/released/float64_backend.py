"""A whole backend in one file. It is slow, and computes and caches everything in float64."""

import math

import numpy as np

import inferloom
from inferloom import ops
from inferloom.backend import Aborted, Backend, Program, Readout, Result
from inferloom.errors import BackendError

ACTIVATIONS = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf, otypes="d")(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


class Float64Program(Program):
    device = "cpu"

    def __init__(self, plan, settings):
        if settings.device not in (None, "cpu"):
            raise BackendError(f"The float64 backend has no device {settings.device!r}.")
        self.plan = plan
        self.pages = []  # each maps (slot, position in the page) to a key and a value

    def run(self, routine, batch):
        routine, values = self.plan.routines[routine], {}
        for node in routine.nodes:
            if batch.abort[0]:
                raise Aborted
            results = self.compute(node.op, batch, *(values[x] for x in node.inputs))
            values.update(zip(node.outputs, as_tuple(results), strict=True))
        return Result() if routine.output is None else read_out(values[routine.output], batch)

    def reserve_pages(self, count):
        self.pages += [{} for _ in range(count - len(self.pages))]

    def copy_pages(self, pairs):
        for source, destination in pairs:
            self.pages[destination] = dict(self.pages[source])

    def close(self):
        self.pages.clear()

    def compute(self, op, batch, *inputs):
        x = inputs[0] if inputs else None
        match op:
            case ops.Input():
                return getattr(batch, op.name)
            case ops.Lookup():
                return np.vstack([op.table.floats(row, row + 1) for row in x], dtype=np.float64)
            case ops.Linear():
                weight = op.weight.floats(0, op.weight.row_count)
                return x @ weight.T + (0 if op.bias is None else op.bias)
            case ops.Norm():
                return norm(op, x.reshape(-1, len(op.weight))).reshape(x.shape)
            case ops.Activation():
                return ACTIVATIONS[op.kind](x)
            case ops.Add():
                return x + inputs[1]
            case ops.Multiply():
                return x * inputs[1]
            case ops.Affine():
                return x * op.scale + op.shift
            case ops.Slice():
                return x[:, op.start : op.stop]
            case ops.Concatenate():
                return np.hstack(inputs)
            case ops.SelectRows():
                return x[batch.output_rows]
            case ops.Rope():
                return rope(op, x.reshape(len(x), -1, op.head_size), batch.positions)
            case ops.Attention():
                spans = map(slice, batch.starts, batch.starts[1:])
                return attend(op, x, batch, [(inputs[1][s], inputs[2][s]) for s in spans])
            case ops.Store():
                for row, sequence in enumerate(sequence_of_each_row(batch)):
                    page, offset = self.locate(batch.page_tables[sequence], batch.positions[row])
                    page[op.slot, offset] = x[row], inputs[1][row]
                return ()
            case ops.CachedAttention():
                return attend(op.attention, x, batch, list(self.read_cache(op, batch)))
            case ops.Custom():
                return op.op.compute(*(each.astype(np.float32) for each in inputs), **op.settings)
        raise BackendError(f"The float64 backend lacks the op {type(op).__name__}.")

    def locate(self, table, position):
        return self.pages[table[position // self.page_size]], position % self.page_size

    def read_cache(self, op, batch):
        """Yield the keys and values that each sequence attends to."""
        tables, lengths = batch.page_tables, batch.positions[batch.starts[1:] - 1] + 1
        if op.attention.kind == "cross":
            tables, lengths = batch.source_tables, batch.source_lengths
        for table, length in zip(tables, lengths, strict=True):
            places = (self.locate(table, position) for position in range(length))
            yield np.stack([page[op.slot, offset] for page, offset in places], axis=1)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def sequence_of_each_row(batch):
    return np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))


def norm(op, runs):
    if op.kind == "layer":
        runs = runs - runs.mean(axis=1, keepdims=True)
    scaled = runs * op.weight / np.sqrt((runs**2).mean(axis=1, keepdims=True) + op.eps)
    return scaled if op.bias is None else scaled + op.bias


def rope(op, heads, positions):
    pairs = np.arange(len(op.frequencies))
    real, imaginary = pairs, pairs + len(pairs)
    if op.pairing == "adjacent":
        real, imaginary = 2 * pairs, 2 * pairs + 1
    angles = np.float64(np.float32(positions)[:, None, None] * op.frequencies)
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * np.exp(1j * angles) * op.magnitude
    heads = heads.copy()
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads.reshape(len(heads), -1)


def attend(op, queries, batch, keys_and_values):
    mixed = np.empty(queries.shape)
    kv_head = np.arange(op.heads) // (op.heads // op.kv_heads)
    for row, sequence in enumerate(sequence_of_each_row(batch)):
        k, v = (x.reshape(len(x), -1, op.head_size)[:, kv_head] for x in keys_and_values[sequence])
        scores = np.einsum("hd,khd->hk", queries[row].reshape(op.heads, -1), k) * op.score_scale
        distances = np.arange(len(k)) - batch.positions[row]
        if op.soft_cap:
            scores = op.soft_cap * np.tanh(scores / op.soft_cap)
        if op.alibi_slopes is not None:
            scores -= np.outer(op.alibi_slopes, abs(distances))
        if op.relative_bias is not None:
            reach = op.relative_bias.shape[1] // 2
            scores += op.relative_bias[:, distances.clip(-reach, reach) + reach]
        if op.kind == "causal":
            scores[:, distances > 0] = -np.inf
        if op.window:
            scores[:, abs(distances) >= op.window] = -np.inf
        mixed[row] = np.einsum("hk,khd->hd", np.exp(log_softmax(scores)), v).ravel()
    return mixed


def log_softmax(rows):
    shifted = rows - rows.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def read_out(rows, batch):
    if batch.readout is Readout.VALUES:
        return Result(values=rows.astype(np.float32))
    argmax = np.where(np.isnan(rows).any(axis=1), -1, rows.argmax(axis=1)).astype(np.int32)
    if batch.readout is Readout.ARGMAX:
        return Result(argmax=argmax)
    logprobs = log_softmax(rows)[np.arange(len(rows)), batch.targets]
    return Result(argmax=argmax, logprobs=logprobs.astype(np.float32))


@inferloom.hookimpl
def inferloom_backends():
    return [Backend(name="float64", compile=Float64Program)]
