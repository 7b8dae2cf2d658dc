"""One branch of a task, as the engine sees it. Nothing but the roster changes it."""

import bisect
import enum
from typing import Any

import attrs

from inferloom._engine.fairness import Client
from inferloom._engine.pages import page_key, root_key
from inferloom._engine.task import Task
from inferloom.drafts import Text


class Status(enum.Enum):
    WAITING = enum.auto()
    """It holds no memory: it is new or was preempted, or its routine has no KV cache."""

    ENCODING = enum.auto()
    """It holds memory, and its encoder has yet to run."""

    RUNNING = enum.auto()
    """It holds memory, and is in prefill or decode."""

    FINISHED = enum.auto()


@attrs.define(kw_only=True, eq=False)
class Sequence:
    task: Task[Any]
    client: Client

    arrival: int
    """Counts up with each task, and is the same for all its branches."""

    branch: int
    tokens: list[int]

    original_length: int
    """How many of the tokens are still those that its task started with."""

    wanted_from: int
    """The first position whose output row the task has yet to get."""

    drafted_from: int
    """The first position whose token the task may yet take back."""

    settled: int | None = None
    """For a draft model, a position to which it can go back even several steps later."""

    text: Text | None = None
    """What the drafter knows it as."""

    status: Status = Status.WAITING

    computed: int = 0
    """How many of the tokens are in the sequence's memory."""

    stage: int = 0
    """The next to run, of a sequence that is long enough to run in stages."""

    cached_tokens: int | None = None
    """How many were found in the prefix cache when it first ran."""

    snapshots: list[int] = attrs.field(factory=list)
    """The positions at which its windows and its state are saved for later prompts."""

    page_keys: list[bytes] = attrs.field(factory=list)
    """Those that `page_key` has worked out so far."""

    @property
    def holds_memory(self) -> bool:
        return self.status is Status.RUNNING or self.status is Status.ENCODING

    @property
    def ready(self) -> bool:
        """Whether there is a row to compute that the task would take now."""
        return self.wanted_from < len(self.tokens) and not self.task.paused

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def seats(self) -> int:
        """How many sequences it stands for: a prompt has yet to fork into its answers."""
        work = self.task.work
        return work.branch_count if len(self.tokens) <= len(work.tokens) else 1

    def common_length(self, other: "Sequence") -> int:
        """How many tokens two branches of one task start with alike."""
        start = min(self.original_length, other.original_length)
        ours, theirs = self.tokens[start:], other.tokens[start:]
        lengths = range(1, min(len(ours), len(theirs)) + 1)
        return start + bisect.bisect_left(lengths, True, key=lambda n: ours[:n] != theirs[:n])

    def page_key(self, index: int, page_size: int) -> bytes:
        """The name, in the prefix cache, of everything up to the end of a full page."""
        keys, work = self.page_keys, self.task.work
        for start in range(len(keys) * page_size, (index + 1) * page_size, page_size):
            previous = keys[-1] if keys else root_key(work.salt, work.encoder_input)
            keys.append(page_key(previous, self.tokens[start : start + page_size]))
        return keys[index]
