"""The ways in which a caller waits for tasks. However the wait ends, nothing is left running."""

from __future__ import annotations

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeAlias, TypeVar

from inferloom._engine.engine import Engine
from inferloom._engine.fairness import Client
from inferloom._engine.task import Task
from inferloom.errors import InferloomError, InvalidInput, ModelClosed

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Errors: TypeAlias = Literal["raise", "return"]

_SECONDS_AT_ONCE = 0.1


def interruptibly(block: Callable[..., Outcome]) -> Outcome:
    """Wait a little at a time: on Windows, Ctrl-C wakes no thread that waits for a lock."""
    while True:
        with contextlib.suppress(TimeoutError, queue.Empty):
            return block(timeout=_SECONDS_AT_ONCE)


@contextlib.contextmanager
def running(engine: Engine, tasks: Sequence[Task[Any]]) -> Iterator[None]:
    try:
        engine.submit(tasks)
        yield
    finally:
        for task in tasks:
            task.future.cancel()


def prepare_all(
    make: Callable[[Item], Task[Outcome]], items: Iterable[Item]
) -> list[Task[Outcome]]:
    """Check every input before any of them runs."""
    tasks = []
    for index, item in enumerate(items):
        try:
            tasks.append(make(item))
        except InferloomError as error:
            raise _with_index(error, index) from error.__cause__
    return tasks


def wait(engine: Engine, tasks: Sequence[Task[Outcome]]) -> list[Outcome]:
    with running(engine, tasks):
        # The last one first: this thread then wakes once, not once for every result.
        outcomes = [_result(task.future) for task in reversed(tasks)]
    return outcomes[::-1]


async def wait_async(engine: Engine, tasks: Sequence[Task[Outcome]]) -> list[Outcome]:
    import asyncio

    with running(engine, tasks):
        return await asyncio.gather(*(asyncio.wrap_future(task.future) for task in tasks))


def each(
    engine: Engine,
    make: Callable[[Item], Task[Outcome]],
    items: Iterable[Item],
    *,
    ahead: int,
    errors: Errors,
    owner: object,
) -> Generator[Outcome | InferloomError]:
    """Yield results in order, reading at most `ahead` inputs beyond the last one yielded."""
    if errors not in ("raise", "return"):
        raise InvalidInput(f"errors={errors!r} must be 'raise' or 'return'.")
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidInput(f"Expected several inputs, such as a list, but got {items!r:.80}.")
    engine.check_open()
    return _each(engine, make, items, ahead, errors, owner)


def _each(
    engine: Engine,
    make: Callable[[Item], Task[Outcome]],
    items: Iterable[Item],
    ahead: int,
    errors: Errors,
    owner: object,  # held so that the model outlives the iteration
) -> Generator[Outcome | InferloomError]:
    started: deque[tuple[int, Future[Outcome]]] = deque()
    client = Client()

    def take_oldest() -> Outcome | InferloomError:
        index, future = started[0]
        error = interruptibly(future.exception)
        started.popleft()
        if isinstance(error, InferloomError) and not isinstance(error, ModelClosed):
            if errors == "return":
                return error
            raise _with_index(error, index)
        return future.result()

    try:
        for index, item in enumerate(items):
            try:
                task = make(item)
            except InferloomError as error:
                started.append((index, Future()))
                started[-1][1].set_exception(error)
            else:
                started.append((index, task.future))
                engine.submit([task], client)
            while started and (len(started) >= ahead or started[0][1].done()):
                yield take_oldest()
        while started:
            yield take_oldest()
    finally:
        for _, future in started:
            future.cancel()


def _result(future: Future[Outcome]) -> Outcome:
    interruptibly(future.exception)  # a task's own TimeoutError must not pass for the wait's
    return future.result()


def _with_index(error: InferloomError, index: int) -> InferloomError:
    error.args = (f"Input at index {index}: {error}",)
    return error
