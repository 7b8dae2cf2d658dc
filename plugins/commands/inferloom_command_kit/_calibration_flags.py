"""The flags that `convert` and `compare` share for calibration."""

from pathlib import Path

import click

from inferloom_command_kit._flags import Callback

_OWN_TEXT = "\0"  # no argument can hold it


def _text(context: click.Context, flag: click.Parameter, given: str | None) -> Path | bool:
    if given == "":
        raise click.BadParameter("the file's name is empty.")
    return Path(given) if given and given != _OWN_TEXT else given is not None


def calibration_flags(callback: Callback) -> Callback:
    """Gives `calibrate`, a path or whether it was asked for, and `imatrix`, a path or None."""
    callback = click.option(
        "--imatrix",
        type=Path,
        metavar="FILE",
        help="Weight the rounding by this importance matrix of llama.cpp's.",
    )(callback)
    return click.option(
        "--calibrate",
        is_flag=False,
        flag_value=_OWN_TEXT,
        callback=_text,
        metavar="[FILE]",
        help="Round for what the model does on this text, or without FILE on a text of its own.",
    )(callback)
