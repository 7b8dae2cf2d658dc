"""A comparison as a picture: quality against size, and the running estimates."""

import importlib.util
import itertools
import os
from pathlib import Path
from typing import Any

import attrs

import inferloom_files as files
from inferloom import InferloomError
from inferloom.errors import InvalidInput, install_hint

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "osD^vPX"
_SMALLEST_KL = 1e-8  # the resolution of the saved logits; a logarithmic axis cannot show 0


@attrs.frozen(kw_only=True)
class Series:
    """What is drawn of one model."""

    name: str
    mebibytes: float
    kl_mean: float

    running_perplexity: list[float]
    """The estimate after each chunk."""


def picture_format(path: str | os.PathLike[str]) -> str:
    """Raise now if `draw` could not write this file."""
    if (kind := Path(path).suffix.lower().removeprefix(".")) not in _FORMATS:
        raise InvalidInput(f"A plot's name ends in .{', .'.join(_FORMATS)}, and {path} does not.")
    if not Path(path).parent.is_dir():
        raise InvalidInput(f"Cannot write {path}: its folder does not exist.")
    if importlib.util.find_spec("matplotlib") is None:
        raise InferloomError(f"A plot needs matplotlib. {install_hint('plot')}")
    return kind


def draw(models: list[Series], context: int, path: str | os.PathLike[str]) -> None:
    """The first of `models` is the base."""
    kind = picture_format(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    quality, running = figure.subplots(1, 2)
    base, *candidates = models
    base_style = {"color": "black", "linestyle": "--", "linewidth": 1.2, "zorder": 3}
    handles = [quality.axvline(base.mebibytes, **base_style)]
    running.plot(*_running_estimates(base), **base_style)
    for number, (model, marker) in enumerate(zip(candidates, itertools.cycle(_MARKERS))):
        style: dict[str, Any] = {"color": f"C{number}", "marker": marker}
        kl = max(model.kl_mean, _SMALLEST_KL)
        handles += quality.plot(model.mebibytes, kl, linestyle="none", markersize=8, **style)
        running.plot(
            *_running_estimates(model), linewidth=1.2, markersize=4, markevery=[-1], **style
        )

    quality.set(title="Quality against size", xlabel="weights (MiB)", yscale="log")
    quality.set_ylabel("mean KL divergence from the base (lower is better)")
    running.set(title="Running estimate", ylabel="perplexity")
    running.set_xlabel(f"chunks of {context:,} tokens")
    running.locator_params(axis="x", integer=True)
    for axes in (quality, running):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    names = [f"{base.name} (base)", *(model.name for model in candidates)]
    legend = figure.legend(handles, names, loc="outside right center", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    with files.write_whole(path) as file:
        figure.savefig(file, format=kind, dpi=110)


def _running_estimates(model: Series) -> tuple[range, list[float]]:
    return range(1, len(model.running_perplexity) + 1), model.running_perplexity
