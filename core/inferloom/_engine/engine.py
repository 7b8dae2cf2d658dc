"""The thread that runs a model's steps. Any other thread may submit or cancel tasks."""

import os
import queue
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from inferloom._engine.fairness import Client
from inferloom._engine.runner import Runner
from inferloom._engine.task import Task
from inferloom.errors import DeviceFailed, ModelClosed
from inferloom.results import Stats


class Engine:
    def __init__(self, runner: Runner):
        self.program = runner.program
        self._runner = runner
        self._scheduler = runner.scheduler
        self._disk = runner.scheduler.roster.memory.disk
        self._inbox = queue.SimpleQueue[tuple[list[Task[Any]], Client] | None]()
        # Reentrant, because the garbage collector may close the engine from inside `submit`.
        self._lock = threading.RLock()
        self.closed = False
        self._crash: BaseException | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="inferloom-engine", daemon=True)
        self._thread.start()

    @property
    def stats(self) -> Stats:
        return self._runner.stats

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
        self._runner.stop()
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _closed_error(self) -> ModelClosed:
        if self._crash is None:
            return ModelClosed("The model is closed.")
        reason = f"The model's engine stopped on {self._crash!r}. Load it again."
        error = ModelClosed(str(self._crash) if isinstance(self._crash, DeviceFailed) else reason)
        error.__cause__ = self._crash
        return error

    def _on_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            self._runner.note_cancellation()
            self.wake()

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
            self._runner.close()

    def _step(self) -> bool:
        """Run one step. Return False if there was no work, so that the thread may sleep."""
        self._drain_inbox()
        return self.closed or self._runner.step()

    def _drain_inbox(self) -> None:
        while not self._inbox.empty():
            self._take(self._inbox.get())

    def _take(self, submitted: tuple[list[Task[Any]], Client] | None) -> None:
        if submitted is not None:
            tasks, client = submitted
            for task in tasks:
                if not task.future.done():
                    self._scheduler.add(task, client)
