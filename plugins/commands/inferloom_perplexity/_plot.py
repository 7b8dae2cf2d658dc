"""A comparison as a picture: quality against size, and the running estimates."""

import importlib.util
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

import inferloom_files as files
from inferloom import InferloomError
from inferloom.errors import InvalidInput, install_hint
from inferloom_perplexity._comparison import Comparison, Row

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "osD^vPX"
_SMALLEST_KL = 1e-8  # the saved logits resolve no less, and the axis is logarithmic


def picture_format(path: str | os.PathLike[str]) -> str:
    """Raise now if `draw` could not write this file."""
    if (kind := Path(path).suffix.lower().removeprefix(".")) not in _FORMATS:
        raise InvalidInput(f"A plot's name ends in .{', .'.join(_FORMATS)}, and {path} does not.")
    if not Path(path).parent.is_dir():
        raise InvalidInput(f"Cannot write {path}: its folder does not exist.")
    if importlib.util.find_spec("matplotlib") is None:
        raise InferloomError(f"A plot needs matplotlib. {install_hint('plot')}")
    return kind


def draw(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    kind = picture_format(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    quality, running = figure.subplots(1, 2)
    base, *candidates = comparison.rows
    base_style = {"color": "black", "linestyle": "--", "linewidth": 1.2, "zorder": 3}
    handles = [quality.axvline(_mebibytes(base), **base_style)]
    running.plot(*_running_estimates(base), **base_style)
    for number, (row, marker) in enumerate(zip(candidates, itertools.cycle(_MARKERS))):
        style: dict[str, Any] = {"color": f"C{number}", "marker": marker}
        kl = max(row.kl_mean, _SMALLEST_KL)
        handles += quality.plot(_mebibytes(row), kl, linestyle="none", markersize=8, **style)
        running.plot(*_running_estimates(row), linewidth=1.2, markersize=4, markevery=[-1], **style)

    quality.set(title="Quality against size", xlabel="weights (MiB)", yscale="log")
    quality.set_ylabel("mean KL divergence from the base (lower is better)")
    running.set(title="Running estimate", ylabel="perplexity")
    running.set_xlabel(f"chunks of {comparison.context:,} tokens")
    running.locator_params(axis="x", integer=True)
    for axes in (quality, running):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    names = [f"{base.name} (base)", *(row.name for row in candidates)]
    legend = figure.legend(handles, names, loc="outside right center", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    with files.write_whole(path) as file:
        figure.savefig(file, format=kind, dpi=110)


def _mebibytes(row: Row) -> float:
    return row.weight_bytes / 2**20


def _running_estimates(row: Row) -> tuple[range, Any]:
    totals = np.cumsum([loss.total for loss in row.chunk_losses])
    tokens = np.cumsum([loss.tokens for loss in row.chunk_losses])
    return range(1, len(totals) + 1), np.exp(totals / tokens)
