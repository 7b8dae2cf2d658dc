"""Streams of answers' chunks. Closing a stream, or dropping it, cancels the work."""

import contextlib
import functools
import queue
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self, TypeAlias

import attrs

from inferloom._engine.engine import Engine
from inferloom._engine.waiting import interruptibly
from inferloom._jobs.generation import GenerationTask
from inferloom.results import Chunk, Completion

Event: TypeAlias = Chunk | Future[Completion]
"""A chunk, or the future of a task that has ended."""


class _BaseStream:
    def __init__(
        self,
        engine: Engine,
        tasks: Sequence[GenerationTask],
        owner: object,
        put: Callable[[Event], None],
    ):
        self._owner = owner  # so that the model outlives its stream
        self._unfinished = len(tasks)
        first_index = 0
        for task in tasks:
            task.on_chunk = functools.partial(_renumber, put, first_index) if first_index else put
            task.future.add_done_callback(put)
            first_index += task.answer_count
        self._cancel = weakref.finalize(self, _cancel_all, [task.future for task in tasks])
        engine.submit(tasks)

    def close(self) -> None:
        self._unfinished = 0
        self._cancel()

    def _chunk_of(self, event: Event) -> Chunk | None:
        """Count a task's end, and raise its error if it failed."""
        if isinstance(event, Chunk):
            return event
        if self._unfinished:
            self._unfinished -= 1
            event.result()
        return None


class Stream(_BaseStream):
    def __init__(self, engine: Engine, tasks: Sequence[GenerationTask], owner: object):
        self._events = queue.SimpleQueue[Event]()
        super().__init__(engine, tasks, owner, self._events.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            while self._unfinished:
                if chunk := self._chunk_of(interruptibly(self._events.get)):
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_BaseStream):
    def __init__(self, engine: Engine, tasks: Sequence[GenerationTask], owner: object):
        import asyncio

        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        def put(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody is reading
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._events = events
        super().__init__(engine, tasks, owner, put)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            while self._unfinished:
                if chunk := self._chunk_of(await self._events.get()):
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


def _renumber(put: Callable[[Event], None], first_index: int, chunk: Chunk) -> None:
    put(attrs.evolve(chunk, index=first_index + chunk.index))


def _cancel_all(futures: list[Future[Completion]]) -> None:
    for future in futures:
        future.cancel()
