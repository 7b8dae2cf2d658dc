"""Threads that compile at the same time share the work, and stay out of each other's way."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import inferloom_grammar
from inferloom.errors import InvalidInput
from inferloom_grammar import _compiler, _constraints, _limits, _sharing
from support.grammars import BYTES, Pieces, accepts
from support.waiting import wait_for


class Compiler:
    """Regexes that start with "long" use up every tier, and then stay until they are let go."""

    def __init__(self, monkeypatch):
        self.started, self.in_last_tier, self.failures = [], [], []
        self.waiting = set()
        self.let_go = threading.Event()
        self.tokenizer = Pieces(BYTES)
        parse = _constraints.parse_regex

        def parse_slowly(source):
            self.started.append(source)
            if source.startswith("long"):
                end = time.thread_time() + _sharing.TIER_SECONDS[-1]
                while time.thread_time() < end + 0.002:
                    _limits.check_time()
                self.in_last_tier.append(source)
                assert self.let_go.wait(120)
                if self.failures:
                    raise self.failures.pop()
            return parse(source)

        class Watched(Future):
            def exception(future, timeout):
                self.waiting.add(threading.get_ident())
                return super().exception(timeout)

        monkeypatch.setattr(_constraints, "parse_regex", parse_slowly)
        monkeypatch.setattr(_sharing, "Future", Watched)
        monkeypatch.setattr(_sharing, "TIER_SECONDS", (0.01, 0.02, 0.03))

    def compile(self, regex, tokenizer=None):
        return inferloom_grammar.compile(tokenizer or self.tokenizer, regex=regex)

    def six_at_once(self, regex):
        with ThreadPoolExecutor(6) as pool:
            futures = [pool.submit(self.compile, regex) for _ in range(6)]
            try:
                wait_for(lambda: len(self.waiting) == 5, 30)
            finally:
                self.let_go.set()
        return futures


@pytest.fixture
def compiler(monkeypatch):
    return Compiler(monkeypatch)


def test_six_callers_share_one_compilation(compiler):
    grammars = {future.result() for future in compiler.six_at_once("long")}
    assert len(grammars) == 1 and compiler.started == ["long"]


def test_a_refusal_reaches_each_caller_as_an_error_of_its_own(compiler):
    errors = {future.exception() for future in compiler.six_at_once("long(")}
    assert len(errors) == 6 and compiler.started == ["long("]
    assert all(isinstance(error, InvalidInput) and "never closed" in str(error) for error in errors)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_another_caller_takes_over_from_one_that_is_interrupted(compiler, failure):
    compiler.failures.append(failure())
    futures = compiler.six_at_once("long")
    assert [type(future.exception()) for future in futures if future.exception()] == [failure]
    assert all(accepts(future.result(), "long") for future in futures if not future.exception())
    assert compiler.started == ["long", "long"]


def test_long_compilations_queue_while_short_ones_and_other_models_go_ahead(compiler):
    with ThreadPoolExecutor(7) as pool:
        try:
            futures = [pool.submit(compiler.compile, f"long{number}") for number in range(6)]
            wait_for(lambda: len(compiler.started) == 6 and compiler.in_last_tier)
            assert accepts(compiler.compile("short"), "short")
            pool.submit(compiler.compile, "long for another", Pieces(BYTES))
            wait_for(lambda: "long for another" in compiler.in_last_tier, 30)
            time.sleep(0.5)  # room for a wrongly admitted compilation to show
            assert len(compiler.in_last_tier) == 2
        finally:
            compiler.let_go.set()
    assert all(accepts(future.result(), f"long{number}") for number, future in enumerate(futures))


def test_indexing_one_vocabulary_does_not_hold_up_another(monkeypatch):
    slow, began, let_go = Pieces(BYTES), threading.Event(), threading.Event()
    index = _compiler.TokenIndex

    def index_slowly(tokenizer):
        if tokenizer is slow:
            began.set()
            assert let_go.wait(30)
        return index(tokenizer)

    monkeypatch.setattr(_compiler, "TokenIndex", index_slowly)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(inferloom_grammar.compile, slow, regex="a")
        assert began.wait(30)
        assert accepts(inferloom_grammar.compile(Pieces(BYTES), regex="b"), "b")
        let_go.set()
    assert accepts(first.result(), "a")
