"""What a terminal shows while the chunks run, and when they are interrupted."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferloom_command_kit import note, progress_bar
from inferloom_perplexity._estimate import Estimate
from inferloom_perplexity._report import span

if TYPE_CHECKING:
    from tqdm import tqdm


class Bars:
    """A bar for each model in turn, with its running estimate and the time left."""

    def __init__(self, wanted: bool | None):
        self._wanted = wanted
        self._name = ""
        self._bar: tqdm[Any] | None = None
        self.latest: Estimate | None = None

    def show(self, name: str, estimate: Estimate) -> None:
        self.latest = estimate
        if self._bar is None or name != self._name:
            self.close()
            self._name = name
            self._bar = progress_bar(
                wanted=self._wanted,
                desc=name,
                initial=estimate.chunks,
                total=estimate.expected_chunks,
                postfix=_running_figure(estimate),
                unit="chunk",
                leave=False,
            )
        else:
            self._bar.total = estimate.expected_chunks
            self._bar.set_postfix_str(_running_figure(estimate), refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def bars(wanted: bool | None, checkpoint: Path | None) -> Iterator[Bars]:
    try:
        with contextlib.closing(Bars(wanted)) as shown:
            yield shown
    except KeyboardInterrupt:
        if latest := shown.latest:
            advice = "The same command goes on from here." if checkpoint else "Nothing is saved."
            note(f"Stopped after {latest.chunks:,} chunks at {_running_figure(latest)}. {advice}")
        raise


def _running_figure(estimate: Estimate) -> str:
    figure = f"{estimate.perplexity:.4f}"
    return figure + (f" ({span(estimate.interval, '.2f')})" if estimate.interval else "")
