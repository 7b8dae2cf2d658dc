"""Plugins that make a tiny model say, or wait for, what a test needs."""

import math
import threading

import attrs
import numpy as np

import inferloom
from inferloom.backend import Aborted, Backend, Program
from inferloom.registry import discover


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
        self.reserved = 0
        self.closed = False
        self.entered = threading.Event()
        self.gate = threading.Event()
        self.gate.set()
        self.last_free_step = None  # the gate shuts behind the step of this number
        self.failure = None
        self.fails_on = None  # only steps with this token fail
        self.widest_failure = 0
        self.page_limit = math.inf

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
            raise self.watch.failure
        self.watch.steps.append(batch)
        if len(self.watch.steps) == self.watch.last_free_step:
            self.watch.gate.clear()
        return self.inner.run(routine, batch)

    def reserve_pages(self, count):
        if count > self.watch.page_limit:
            raise MemoryError
        self.watch.reserved = count
        self.inner.reserve_pages(count)

    def copy_pages(self, pairs):
        self.inner.copy_pages(pairs)

    def close(self):
        self.watch.closed = True
        self.inner.close()
