"""What a plugin registers to run commands on many machines."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import attrs

__all__ = ["Cluster", "Workers"]

State = TypeVar("State")
Input = TypeVar("Input")
Result = TypeVar("Result")


class Workers(Protocol):
    """Processes that each have room for one model. They pass an `InferloomError` on as it is."""

    @property
    def threads(self) -> int:
        """The CPU threads of each worker."""

    def call(self, function: Callable[[], Result]) -> Result:
        """Run a function once, on one worker."""

    def each(
        self,
        start: Callable[[], State],
        function: Callable[[State, list[Input]], Iterable[Result]],
        inputs: Iterable[Input],
        block_size: int,
    ) -> Iterator[Result]:
        """Yield from `function(state, block)` for each block of the inputs, in order.

        A worker calls `start` once, for its state.
        """

    def serve(
        self,
        start: Callable[[], tuple[Any, Callable[[], None]]],
        *,
        host: str,
        port: int,
        max_requests: int,
        drain_seconds: float,
    ) -> AbstractContextManager[None]:
        """Serve a replica on each worker, and drain them when the block ends.

        `start` returns an ASGI application, and a check that raises if it should be replaced.
        """


@attrs.frozen(kw_only=True)
class Cluster:
    name: str
    """Commands get the flag `--NAME ADDRESS`. The address `local` means this machine alone."""

    help: str

    connect: Callable[[str, int | None, Mapping[str, Any]], AbstractContextManager[Workers]]
    """Takes the address, the number of workers if one was given, and the keywords of `load`."""
