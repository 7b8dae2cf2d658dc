"""An answer's chunks as they come. Closing a stream, or dropping it, cancels the work."""

import contextlib
import queue
import weakref
from collections.abc import Callable
from typing import Self

from inferloom._engine.engine import Engine
from inferloom._engine.waiting import interruptibly
from inferloom._jobs.generation import GenerationTask
from inferloom.results import Chunk


class _BaseStream:
    def __init__(
        self,
        engine: Engine,
        task: GenerationTask,
        owner: object,
        put: Callable[[Chunk | None], None],
    ):
        self._owner = owner  # so that the model outlives its stream
        self._future = task.future
        self._ended = False
        task.on_chunk = put
        task.future.add_done_callback(lambda _: put(None))
        weakref.finalize(self, task.future.cancel)
        engine.submit([task])

    def close(self) -> None:
        self._ended = True
        self._future.cancel()

    def _checked(self, chunk: Chunk | None) -> Chunk | None:
        """None marks the end of the task, whose error is raised here if it failed."""
        if chunk is None and not self._ended:
            self._ended = True
            self._future.result()
        return chunk


class Stream(_BaseStream):
    def __init__(self, engine: Engine, task: GenerationTask, owner: object):
        self._chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
        super().__init__(engine, task, owner, self._chunks.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            chunk = None if self._ended else self._checked(interruptibly(self._chunks.get))
        except BaseException:
            self.close()
            raise
        if chunk is None:
            raise StopIteration
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_BaseStream):
    def __init__(self, engine: Engine, task: GenerationTask, owner: object):
        import asyncio

        loop = asyncio.get_running_loop()
        chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()

        def put(chunk: Chunk | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody is reading
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        self._chunks = chunks
        super().__init__(engine, task, owner, put)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            chunk = None if self._ended else self._checked(await self._chunks.get())
        except BaseException:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
