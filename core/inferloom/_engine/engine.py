"""The thread that runs a model's steps. Any other thread may submit or cancel tasks."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from inferloom._engine.batching import make_batch, result_rows
from inferloom._engine.fairness import Client
from inferloom._engine.groups import PageCopy
from inferloom._engine.scheduler import Scheduler
from inferloom._engine.sequence import Sequence
from inferloom._engine.step import Step
from inferloom._engine.task import Output, Task
from inferloom._graph.adapted import variant_name
from inferloom._graph.stages import Stages, stage_name
from inferloom.arrays import Floats
from inferloom.backend import Aborted, Batch, Program, Result
from inferloom.errors import BackendError, ModelClosed, PluginError
from inferloom.results import Stats


class Engine:
    def __init__(self, program: Program, scheduler: Scheduler, stages: Stages):
        self.program = program
        self._scheduler = scheduler
        self._stages = stages
        self._disk = scheduler.roster.memory.disk
        self._hidden_states = weakref.WeakKeyDictionary[Sequence, Floats | None]()
        self._inbox = queue.SimpleQueue[tuple[list[Task[Any]], Client] | None]()
        # Reentrant, because the garbage collector may close the engine from inside `submit`.
        self._lock = threading.RLock()
        self.closed = False
        self._crash: BaseException | None = None
        self._has_tasks_to_drop = False
        self._current: tuple[Step, Batch] | None = None
        self._steps = 0
        self._sequence_steps = 0
        self._computed_tokens = 0
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="inferloom-engine", daemon=True)
        self._thread.start()

    @property
    def stats(self) -> Stats:
        scheduler, roster = self._scheduler, self._scheduler.roster
        pool = roster.memory.pools[0]  # the others hold the same tokens, or some of them
        return Stats(
            running=scheduler.running_count,
            waiting=scheduler.waiting_count,
            cache_tokens_used=pool.used * pool.page_size,
            cache_tokens_limit=pool.limit * pool.page_size,
            steps=self._steps,
            sequence_steps=self._sequence_steps,
            computed_tokens=self._computed_tokens,
            cached_tokens=roster.cached_tokens,
            preemptions=roster.preemptions,
        )

    def submit(self, tasks: Iterable[Task[Any]], client: Client | None = None) -> None:
        """Start tasks together, so that they can share their first step.

        Steps are shared among clients. Tasks that come without one are a client of their own.
        """
        self.check_open()
        listed = list(tasks)
        for task in listed:
            task.future.add_done_callback(self._on_done)
        with self._lock:
            self.check_open()
            self._inbox.put((listed, client or Client()))

    def wake(self) -> None:
        """Have the engine look again, because a task was cancelled or is no longer paused."""
        self._inbox.put(None)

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
            self._has_tasks_to_drop = True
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
                began = time.perf_counter()
                if self._step():
                    if self._disk is not None:
                        self._disk.save_after_step(time.perf_counter() - began)
                elif self._disk is None or not self._disk.save_one():
                    self._take(self._inbox.get())
        except BaseException as crash:
            self._crash = crash
        with self._lock:
            self.closed = True
        self._drain_inbox()
        for task in self._scheduler.tasks:
            task.fail(self._closed_error())
        try:
            if self._disk is not None and self._crash is None:
                self._scheduler.drop_ended()
                while self._disk.save_one():
                    pass
        finally:
            self.program.close()

    def _step(self) -> bool:
        """Run one step. Return False if there was no work, so that the thread may sleep."""
        self._drain_inbox()
        if self._has_tasks_to_drop:
            self._has_tasks_to_drop = False
            self._scheduler.drop_ended()
        step = None if self.closed else self._scheduler.next_step()
        if step is None:
            return self.closed
        try:
            result = self._run(step)
        except Aborted:
            self._scheduler.roster.abandon(step)
        except (Exception, SystemExit) as error:
            if (culprit := self._scheduler.isolate_failure(step)) is not None:
                self._fail(culprit, error)
        else:
            self._deliver(step, result)
        finally:
            self._current = self._stages.hidden_states = None
        return True

    def _drain_inbox(self) -> None:
        while not self._inbox.empty():
            self._take(self._inbox.get())

    def _take(self, submitted: tuple[list[Task[Any]], Client] | None) -> None:
        if submitted is not None:
            tasks, client = submitted
            for task in tasks:
                if not task.future.done():
                    self._scheduler.add(task, client)

    def _run(self, step: Step) -> Result:
        batch = make_batch(step)
        self._current = step, batch
        if self.closed or self._has_tasks_to_drop:
            self._abort_if_unwanted()
        if step.copies:
            self._copy_pages(step.copies)
        routine = step.routine
        if step.stage is not None:
            routine = stage_name(routine, step.stage.number)
            self._stages.hidden_states = self._hidden_states.get(step.pieces[0].sequence)
        if rank := max(piece.sequence.task.work.adapter_rank for piece in step.pieces):
            routine = variant_name(routine, rank)
        result = self.program.run(routine, batch)
        self._steps += 1
        self._sequence_steps += len(step.pieces)
        self._computed_tokens += 0 if step.is_partial else len(batch.tokens)
        return result

    def _copy_pages(self, copies: list[PageCopy]) -> None:
        for kind in dict.fromkeys(copy.kind for copy in copies):
            pairs = [(copy.source, copy.destination) for copy in copies if copy.kind == kind]
            self.program.pages_of_kind(kind).copy(pairs)

    def _deliver(self, step: Step, result: Result) -> None:
        scheduler = self._scheduler
        scheduler.mark_computed(step)
        if step.is_partial:
            self._hidden_states[step.pieces[0].sequence] = result.values
            return
        if step.stage is not None:
            del self._hidden_states[step.pieces[0].sequence]
        row, running = 0, scheduler.running_count
        for sequence, _, _, wanted in step.pieces:
            task, first_row = sequence.task, row
            row += len(wanted)
            if task.future.done():
                self._has_tasks_to_drop = True
                continue
            if not wanted:
                continue
            rows = result if len(step.pieces) == 1 else result_rows(result, first_row, row)
            output = Output(
                sequence.branch, wanted.start, rows, sequence.cached_tokens or 0, running
            )
            try:
                if scheduler.apply(task, task.consume(output)):
                    task.complete()
            except (Exception, SystemExit) as error:
                self._fail(task, error)

    def _fail(self, task: Task[Any], error: BaseException) -> None:
        task.fail(_for_the_caller(error))
        self._has_tasks_to_drop = True


def _for_the_caller(error: BaseException) -> BaseException:
    translated: BaseException
    if isinstance(error, MemoryError):
        translated = BackendError(f"Out of memory: {error}")
    elif isinstance(error, StopIteration | StopAsyncIteration | SystemExit):
        # In the caller's thread these would end a stream in silence, or the program.
        translated = PluginError(f"A plugin raised {error!r} while the request ran.")
    else:
        return error
    translated.__cause__ = error
    return translated
