"""Runs the steps that a scheduler decides on, and hands their results to the tasks."""

import weakref
from typing import Any

from inferloom._engine.batching import make_batch, result_rows
from inferloom._engine.drafting import Drafting
from inferloom._engine.groups import copy_pages
from inferloom._engine.scheduler import Scheduler
from inferloom._engine.sequence import Sequence
from inferloom._engine.step import Step
from inferloom._engine.task import Guess, Output, Task
from inferloom._graph.adapted import variant_name
from inferloom._graph.stages import Stages, stage_name
from inferloom.arrays import Floats
from inferloom.backend import Aborted, Batch, Program, Result
from inferloom.errors import BackendError, DeviceFailed, PluginError
from inferloom.results import Stats


class Runner:
    """One thread calls `step`. Others may read `stats`, or call `note_cancellation` or `stop`."""

    def __init__(self, program: Program, scheduler: Scheduler, stages: Stages, drafting: Drafting):
        self.program = program
        self.scheduler = scheduler
        self._stages = stages
        self._drafting = drafting
        drafting.attach(program, scheduler.roster)
        self._hidden_states = weakref.WeakKeyDictionary[Sequence, Floats | None]()
        self._is_stopped = False
        self._has_tasks_to_drop = False
        self._current: tuple[Step, Batch] | None = None
        self._steps = 0
        self._sequence_steps = 0
        self._computed_tokens = 0

    @property
    def stats(self) -> Stats:
        scheduler, roster = self.scheduler, self.scheduler.roster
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

    def note_cancellation(self) -> None:
        self._has_tasks_to_drop = True
        self._abort_if_unwanted()

    def stop(self) -> None:
        self._is_stopped = True
        self._abort_if_unwanted()

    def close(self) -> None:
        try:
            self._drafting.close()
        finally:
            self.program.close()

    def step(self) -> bool:
        """Run one step. Return False if there was no work."""
        self._drafting.forget_ended()
        if self._has_tasks_to_drop:
            self._has_tasks_to_drop = False
            self.scheduler.drop_ended()
        step = None if self._is_stopped else self.scheduler.next_step()
        if step is None:
            return self._is_stopped
        try:
            batch = make_batch(step, has_whole_rows=self.scheduler.limits.has_whole_rows)
            result = self._run(step, batch)
        except Aborted:
            self.scheduler.roster.abandon(step)
        except DeviceFailed:
            raise  # which stops the engine
        except (Exception, SystemExit) as error:
            if (culprit := self.scheduler.isolate_failure(step)) is not None:
                self._fail(culprit, error)
        else:
            self._deliver(step, batch, result)
        finally:
            self._current = self._stages.hidden_states = None
        return True

    def _abort_if_unwanted(self) -> None:
        if (current := self._current) is not None:
            step, batch = current
            if self._is_stopped or all(piece.sequence.task.future.done() for piece in step.pieces):
                batch.abort[0] = 1

    def _run(self, step: Step, batch: Batch) -> Result:
        self._current = step, batch
        if self._is_stopped or self._has_tasks_to_drop:
            self._abort_if_unwanted()
        if step.copies:
            copy_pages(self.program, step.copies)
        self._drafting.note_step(step)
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

    def _deliver(self, step: Step, batch: Batch, result: Result) -> None:
        scheduler = self.scheduler
        scheduler.mark_computed(step)
        if step.is_partial:
            self._hidden_states[step.pieces[0].sequence] = result.values
            return
        if step.stage is not None:
            del self._hidden_states[step.pieces[0].sequence]
        row, running = 0, scheduler.running_count
        guesses: list[tuple[Task[Any], Guess]] = []
        for sequence, _, _, wanted in step.pieces:
            task, first_row = sequence.task, row
            row += len(wanted)
            if task.future.done():
                self._has_tasks_to_drop = True
                continue
            if not wanted:
                continue
            rows = result if len(step.pieces) == 1 else result_rows(batch, result, first_row, row)
            output = Output(
                sequence.branch, wanted.start, rows, sequence.cached_tokens or 0, running
            )
            try:
                changes = list(task.consume(output))
                if scheduler.apply(task, changes):
                    task.complete()
                guesses += ((task, each) for each in changes if isinstance(each, Guess))
            except (Exception, SystemExit) as error:
                self._fail(task, error)
        if guesses:
            self._add_drafts([(task, guess) for task, guess in guesses if not task.future.done()])

    def _add_drafts(self, guesses: list[tuple[Task[Any], Guess]]) -> None:
        try:
            self._drafting.resolve(guesses)
        except Exception as error:
            for task, _ in guesses:
                self._fail(task, error)
        else:
            for task, guess in guesses:
                self.scheduler.roster.add_draft(task, guess.branch, list(guess.drafted))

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
