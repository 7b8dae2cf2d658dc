"""The thread that runs a model's steps. Any other thread may submit or cancel tasks."""

import os
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from inferloom._engine.batching import make_batch, result_rows
from inferloom._engine.scheduler import Scheduler, Step
from inferloom._engine.task import Output, Task
from inferloom.backend import Aborted, Batch, Program, Result
from inferloom.errors import BackendError, ModelClosed
from inferloom.results import Stats


class Engine:
    def __init__(self, program: Program, scheduler: Scheduler):
        self.program = program
        self._scheduler = scheduler
        self._inbox: queue.SimpleQueue[list[Task[Any]]] = queue.SimpleQueue()
        # Reentrant, because the garbage collector may close the engine from inside `submit`.
        self._lock = threading.RLock()
        self.closed = False
        self._crash: BaseException | None = None
        self._some_task_ended = False
        self._current: tuple[Step, Batch] | None = None
        self._reserved_pages = 0
        self._steps = 0
        self._sequence_steps = 0
        self._computed_tokens = 0
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="inferloom-engine", daemon=True)
        self._thread.start()

    @property
    def stats(self) -> Stats:
        scheduler = self._scheduler
        pools = scheduler.memory.pools
        return Stats(
            running=scheduler.running_count,
            waiting=scheduler.waiting_count,
            cache_tokens_used=sum(pool.used * pool.page_size for pool in pools),
            cache_tokens_limit=sum(pool.limit * pool.page_size for pool in pools),
            steps=self._steps,
            sequence_steps=self._sequence_steps,
            computed_tokens=self._computed_tokens,
            cached_tokens=scheduler.cached_tokens,
            preemptions=scheduler.preemptions,
        )

    def submit(self, tasks: Iterable[Task[Any]]) -> None:
        """Start tasks together, so that they can share their first step."""
        self.check_open()
        listed = list(tasks)
        for task in listed:
            task.future.add_done_callback(self._on_done)
        with self._lock:
            self.check_open()
            self._inbox.put(listed)

    def wake(self) -> None:
        """Have the engine look again, because a task was cancelled or is no longer paused."""
        self._inbox.put([])

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise ModelClosed(
                "This model was loaded before a fork, which its threads did not survive. "
                "Load it again in this process."
            )
        if self.closed:
            raise self._closed_error()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self.closed = True
        self._abort_if_unwanted()
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _closed_error(self) -> ModelClosed:
        if self._crash is None:
            return ModelClosed("The model is closed.")
        error = ModelClosed(f"The model's engine stopped on {self._crash!r}. Load it again.")
        error.__cause__ = self._crash
        return error

    def _on_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._some_task_ended = True
            self._abort_if_unwanted()
            self.wake()

    def _abort_if_unwanted(self) -> None:
        if (current := self._current) is not None:
            step, batch = current
            if self.closed or all(piece.sequence.task.future.done() for piece in step.pieces):
                batch.abort[0] = 1

    def _serve(self) -> None:
        try:
            while not self.closed:
                if not self._step():
                    self._take(self._inbox.get())
        except BaseException as crash:
            self._crash = crash
        with self._lock:
            self.closed = True
        self._drain_inbox()
        for task in self._scheduler.tasks:
            task.fail(self._closed_error())
        self.program.close()

    def _step(self) -> bool:
        """Run one step. Return False if there was no work, so that the thread may sleep."""
        self._drain_inbox()
        if self._some_task_ended:
            self._some_task_ended = False
            self._scheduler.drop_ended()
        step = None if self.closed else self._scheduler.next_step()
        if step is None:
            return self.closed
        try:
            result = self._run(step)
        except Aborted:
            return True
        except Exception as error:
            cause = BackendError(f"Out of memory: {error}") if type(error) is MemoryError else error
            for piece in step.pieces:
                self._fail(piece.sequence.task, cause)
        else:
            self._deliver(step, result)
        finally:
            self._current = None
        return True

    def _drain_inbox(self) -> None:
        while not self._inbox.empty():
            self._take(self._inbox.get())

    def _take(self, tasks: list[Task[Any]]) -> None:
        for task in tasks:
            if not task.future.done():
                self._scheduler.add(task)

    def _run(self, step: Step) -> Result:
        batch = make_batch(step)
        self._current = step, batch
        if self.closed or self._some_task_ended:
            self._abort_if_unwanted()
        if any(self._reserved_pages < pool.touched for pool in self._scheduler.memory.pools):
            # Only what this step needs, so that a failure to grow does not doom later steps.
            tables = (batch.page_tables, batch.source_tables)
            needed = 1 + max(int(table.max(initial=-1)) for table in tables)
            if needed > self._reserved_pages:
                self.program.reserve_pages(needed)
                self._reserved_pages = needed
        if step.copies:
            self.program.copy_pages(step.copies)
        result = self.program.run(step.routine, batch)
        self._steps += 1
        self._sequence_steps += len(step.pieces)
        self._computed_tokens += len(batch.tokens)
        return result

    def _deliver(self, step: Step, result: Result) -> None:
        scheduler = self._scheduler
        scheduler.mark_computed(step)
        row = 0
        for sequence, _, _, wanted in step.pieces:
            task, first_row = sequence.task, row
            row += len(wanted)
            if not wanted or task.future.done():
                continue
            output = Output(
                branch=sequence.branch,
                position=wanted.start,
                rows=result_rows(result, first_row, row),
                cached_tokens=sequence.cached_tokens or 0,
                running=scheduler.running_count,
            )
            try:
                scheduler.apply(task, task.consume(output))
                if task not in scheduler.tasks:
                    task.complete()
            except Exception as error:
                self._fail(task, error)

    def _fail(self, task: Task[Any], error: Exception) -> None:
        task.fail(error)
        self._some_task_ended = True
