"""Loading the model that a command line names, here or in another process."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs
import click

import inferloom
from inferloom.cluster import Workers
from inferloom.loader import Progress
from inferloom.registry import Registry
from inferloom_command_kit._output import progress_bar

if TYPE_CHECKING:
    from tqdm import tqdm


@attrs.frozen(kw_only=True)
class ModelOptions:
    """The arguments of `inferloom.load` that the command line gave."""

    source: str
    keywords: Mapping[str, Any]

    def adapter(self, chosen: str | None) -> str | None:
        """The adapter for a command that runs one: that of `--adapter`, or else a single one."""
        loaded = list(self.keywords.get("adapters", ()))
        if not chosen and len(loaded) > 1:
            raise click.UsageError(
                f"Choose one of the adapters with --adapter: {', '.join(loaded)}."
            )
        return chosen or next(iter(loaded), None)

    def on_workers(self, workers: Workers) -> Self:
        """The same model for a cluster's workers, which have their own folder and threads."""
        keywords = {**self.keywords, "threads": workers.threads}
        if adapters := keywords.get("adapters"):
            keywords["adapters"] = {name: _absolute(each) for name, each in adapters.items()}
        if draft := keywords.get("draft"):
            keywords["draft"] = _absolute(draft)
        return attrs.evolve(self, source=_absolute(self.source), keywords=keywords)


def _absolute(source: str) -> str:
    return str(Path(source).absolute()) if Path(source).exists() else source


def load_model(options: ModelOptions, registry: Registry) -> "inferloom.Model":
    with download_bar() as progress:
        return inferloom.load(
            options.source, progress=progress, plugins=registry.extras, **options.keywords
        )


@contextlib.contextmanager
def download_bar(*, unit: str = "B") -> Iterator[Progress]:
    """A `progress` callback that shows a bar for each task in turn."""
    bars: dict[str, tqdm[Any]] = {}

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    def progress(task: str, done: int, total: int) -> None:
        if task not in bars:
            close()
            bars[task] = progress_bar(
                desc=task, total=total, initial=done, unit=unit, unit_scale=True, leave=False
            )
        bars[task].total = total
        bars[task].update(done - bars[task].n)

    try:
        yield progress
    finally:
        close()


def portable_plugins(plugins: Iterable[object]) -> list[object]:
    """`plugins=` for another process. It could not import a file's module, so it gets the path."""
    return [getattr(plugin, "__file__", plugin) for plugin in plugins]
