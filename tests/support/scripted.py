"""Plugins that make a tiny model say, or wait for, what a test needs."""

import math
import threading

import attrs
import numpy as np

import inferloom
from inferloom.backend import Aborted, Backend, Pages, Program, Result
from inferloom.registry import discover
from support.tiny_models import BYTE_VOCABULARY_SIZE


class _Script(inferloom.Sampler):
    def __init__(self, tokens):
        self.tokens = list(tokens)

    def apply(self, logits):
        logits.values[logits.tokens != self.tokens[0]] = -np.inf

    def accept(self, token):
        self.tokens.pop(0)


class ScriptPlugin:
    """Adds the option `script`: the tokens that the model will choose."""

    @inferloom.hookimpl
    def inferloom_samplers(self):
        return [
            inferloom.SamplerKind(
                name="script",
                order=-1,
                options=(inferloom.Option(name="script", type=list, help="Tokens to say."),),
                create=lambda options, _: _Script(options["script"]) if options["script"] else None,
            )
        ]


class WatchedBackend:
    """Adds the backend "watched": `numpy`, with each step recorded and open to interference."""

    def __init__(self):
        self.steps = []
        self.routines = []
        self.reserved_of = {"full": 0}
        self.free_memory = lambda: None
        self.closed = False
        self.entered = threading.Event()
        self.gate = threading.Event()
        self.gate.set()
        self.last_free_step = None  # the gate shuts behind the step of this number
        self.failure = None
        self.fails_on = None  # only steps with this token fail
        self.fails_late = False  # after it has written to the cache
        self.widest_failure = 0
        self.skips_arithmetic = False  # every row's logits are zeros
        self.page_limit = math.inf

    @property
    def reserved(self):
        return self.reserved_of["full"]

    @inferloom.hookimpl
    def inferloom_backends(self):
        reference = discover().backends["numpy"]
        return [
            Backend(
                name="watched",
                features=reference.features,
                compile=lambda plan, settings: _Watched(reference.compile(plan, settings), self),
            )
        ]


@attrs.define
class _WatchedPages(Pages):
    inner: Pages
    kind: str
    watch: WatchedBackend

    def reserve(self, count):
        if count > self.watch.page_limit:
            raise MemoryError
        self.watch.reserved_of[self.kind] = count
        self.inner.reserve(count)

    def copy(self, pairs):
        self.inner.copy(pairs)

    def read(self, page):
        return self.inner.read(page)

    def write(self, page, content):
        self.inner.write(page, content)


@attrs.define(slots=False)
class _Watched(Program):
    inner: Program
    watch: WatchedBackend

    def run(self, routine, batch):
        self.watch.entered.set()
        while not self.watch.gate.wait(0.005):
            if batch.abort[0]:
                raise Aborted
        if self.watch.failure is not None and self.watch.fails_on in (None, *batch.tokens):
            self.watch.widest_failure = max(self.watch.widest_failure, len(batch.starts) - 1)
            if self.watch.fails_late:
                self.inner.run(routine, batch)
            raise self.watch.failure
        self.watch.steps.append(batch)
        self.watch.routines.append(routine)
        if len(self.watch.steps) == self.watch.last_free_step:
            self.watch.gate.clear()
        if self.watch.skips_arithmetic:
            rows = np.zeros((len(batch.output_rows), BYTE_VOCABULARY_SIZE), np.float32)
            return Result(values=rows)
        return self.inner.run(routine, batch)

    def reserve_pages(self, count):
        self.pages_of_kind("full").reserve(count)

    def copy_pages(self, pairs):
        self.inner.copy_pages(pairs)

    def pages_of_kind(self, kind):
        return _WatchedPages(self.inner.pages_of_kind(kind), kind, self.watch)

    def free_memory(self):
        return self.watch.free_memory()

    def close(self):
        self.watch.closed = True
        self.inner.close()
