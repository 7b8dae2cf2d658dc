"""Turns huggingface_hub's progress bars into calls of the `progress` callback."""

from collections.abc import Mapping
from typing import Any, Self

from inferloom.loader import Progress


class DownloadProgress:
    """Adds up the bytes of several files. One of unknown size joins the total once it starts."""

    def __init__(self, task: str, sizes: Mapping[str, int], progress: Progress | None):
        self._task = task
        self._sizes = dict(sizes)
        self._done = dict.fromkeys(sizes, 0)
        self._progress = progress

    def bar_class(self, name: str) -> Any:
        """A class to stand in for tqdm while one file is fetched. It draws nothing."""
        combined = self

        class Bar:
            def __init__(self, *, total: int | None = None, initial: int = 0, **appearance: object):
                combined._sizes[name] = total or combined._sizes[name]
                combined._report(name, initial)

            def __enter__(self) -> Self:
                return self

            def update(self, count: int) -> None:
                combined._report(name, combined._done[name] + int(count))

            def _ignore(self, *arguments: object, **keywords: object) -> None:
                pass

            # With `update_transfer`, huggingface_hub makes no second bar for the same bytes.
            update_transfer = set_transfer_postfix_str = _ignore
            set_postfix_str = close = __exit__ = _ignore

        return Bar

    def finish(self, name: str, size: int) -> None:
        """A file gets no bar if the cache has its bytes under another commit."""
        self._sizes[name] = size
        self._report(name, size)

    def _report(self, name: str, done: int) -> None:
        self._done[name] = done
        self._sizes[name] = max(self._sizes[name], done)
        if self._progress:
            self._progress(self._task, sum(self._done.values()), sum(self._sizes.values()))
