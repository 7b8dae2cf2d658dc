"""Recognizing what a wrong kind of download leaves in the place of a file."""

import os

from inferloom.errors import InferloomError


def refuse_placeholder(
    path: str | os.PathLike[str], start: str, error: type[InferloomError]
) -> None:
    """Raise if a file that begins with `start` is a Git LFS pointer or a web page."""
    if start.startswith("version https://git-lfs"):
        raise error(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository."
        )
    if start[:64].lstrip().lower().startswith(("<!doctype html", "<html")):
        raise error(
            f"{path} is a web page. Download the file itself: "
            "on huggingface.co its address has /resolve/ in place of /blob/."
        )
