"""A smaller model as drafter. It has a scheduler and a cache of its own, but no thread."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from inferloom._drafts.pacing import Costs, Pace
from inferloom._engine.drafting import InnerDrafter
from inferloom._engine.fairness import Client
from inferloom._engine.pages import Keep
from inferloom._engine.runner import Runner
from inferloom._engine.task import FIRST_BRANCH, Change, Finish, Follow, Output, Task, Work
from inferloom._jobs.setup import Setup
from inferloom.drafts import DrafterContext, Text
from inferloom.errors import InvalidInput
from inferloom.tokenizer import Tokenizer

_log = logging.getLogger("inferloom.drafts")


class _Guessing(Task[None]):
    """Follows one text. In each round it runs the text's new tokens, and then its own guesses."""

    def __init__(self, text: Text, pace: Pace, vocabulary_size: int):
        length = len(text.tokens)
        work = Work(
            tokens=list(text.tokens),
            wanted_from=length - 1,
            reuse_prefix=text.reuse_prefix,
            keep=Keep.LONG,
        )
        super().__init__(work)
        self.pace = pace
        self.limit = 0
        self._text = text
        self._vocabulary_size = vocabulary_size
        self._settled = length  # the tokens that it has from the text

    @property
    def paused(self) -> bool:
        return len(self.pace.guesses) >= self.limit

    def catch_up(self) -> Follow:
        """Right guesses are run again, which is cheap and needs no state kept for them."""
        keep = min(self._settled, len(self._text.tokens) - 1)
        self._settled = len(self._text.tokens)
        return Follow(FIRST_BRANCH, keep, self._text.tokens[keep:], self._settled)

    def consume(self, output: Output) -> Iterable[Change]:
        assert output.rows.values is not None
        logits = output.rows.values[-1, : self._vocabulary_size]
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise InvalidInput("Its output is not finite.")
        if not self.pace.add_guess(token, logits):
            self.limit = 0
        return [Follow(FIRST_BRANCH, output.position + 1, [token], self._settled)]

    def outcome(self) -> None:
        return None


class DraftModel(InnerDrafter):
    def __init__(self, setup: Setup, runner: Runner, target: DrafterContext):
        _check_can_draft(setup, target)
        self._setup = setup
        self._runner = runner
        self._vocabulary_size = min(target.vocabulary_size, setup.token_limit)
        self._tasks: dict[Text, _Guessing | None] = {}
        self._client = Client()
        self._costs = Costs()
        self._last_pace: Pace | None = None

    def guess(self, limits: Mapping[Text, int]) -> Mapping[Text, Sequence[int]]:
        with self._costs.timing_round():
            started = {text: self._start_round(text, limit) for text, limit in limits.items()}
            tasks = {text: task for text, task in started.items() if task is not None}
            if tasks:
                # A long prompt takes several rounds, so that other answers do not wait for it.
                self._run(steps=max(limits.values()) + 1, tasks=list(tasks.values()))
        return {text: task.pace.guesses for text, task in tasks.items()}

    def forget(self, text: Text) -> None:
        if (task := self._tasks.pop(text, None)) is not None:
            self._end(task)

    def close(self) -> None:
        self._runner.close()

    def _start_round(self, text: Text, limit: int) -> _Guessing | None:
        limit = min(limit, self._setup.info.context - len(text.tokens))
        if text not in self._tasks:
            self._tasks[text] = self._new_task(text) if limit > 0 else None
        if (task := self._tasks[text]) is None:
            return None
        if not task.pace.start_round(text.tokens) or limit <= 0:
            return None
        follow = task.catch_up()
        if task.future.done() or max(follow.tokens) >= self._setup.token_limit:
            self._tasks[text] = None
            self._end(task)
            return None
        self._runner.scheduler.apply(task, [follow])
        task.limit = limit
        return task

    def _new_task(self, text: Text) -> _Guessing | None:
        if max(text.tokens) >= self._setup.token_limit:  # a padding row that this model lacks
            return None
        self._last_pace = Pace(self._costs, self._last_pace)
        task = _Guessing(text, self._last_pace, self._vocabulary_size)
        self._runner.scheduler.add(task, self._client)
        return task

    def _run(self, steps: int, tasks: list[_Guessing]) -> None:
        self.program.pause_threads()  # the two models take turns at the same cores
        for _ in range(steps):
            began = time.perf_counter()
            if all(task.paused for task in tasks) or not self._runner.step():
                break
            self._costs.note_guess(time.perf_counter() - began)
        for task in tasks:
            task.limit = 0
        self._runner.program.pause_threads()

    def _end(self, task: _Guessing) -> None:
        if task.future.done():
            error = task.future.exception()
            _log.warning("The draft model failed, so an answer went on without it: %s", error)
        if task in self._runner.scheduler.tasks:
            self._runner.scheduler.apply(task, [Finish(FIRST_BRANCH)])


def _check_can_draft(setup: Setup, target: DrafterContext) -> None:
    info = setup.info
    if "generate" not in info.jobs or info.is_encoder_decoder:
        raise InvalidInput(f"{info.source} is no decoder-only model, so it cannot be a draft.")
    if setup.found_tokenizer is not None and target.tokenizer is not None:
        difference = _first_difference(setup.found_tokenizer, target.tokenizer)
    elif info.vocabulary_size != target.vocabulary_size:
        difference = f"it has {info.vocabulary_size:,} tokens, not {target.vocabulary_size:,}"
    else:
        difference = None
    if difference:
        raise InvalidInput(
            f"The draft {info.source} has another vocabulary than the model: {difference}. "
            "Take a smaller model of the same family."
        )


def _first_difference(draft: Tokenizer, target: Tokenizer) -> str | None:
    """Control tokens count as empty, since a family's sizes pad and name them differently."""
    for token in range(max(len(draft), len(target))):
        found, wanted = (
            each.token_bytes(token) if token < len(each) else b"" for each in (draft, target)
        )
        if found != wanted:
            texts = [each.decode(errors="replace") for each in (found, wanted)]
            return f"its token {token} is {texts[0]!r:.40}, not {texts[1]!r:.40}"
    return None
