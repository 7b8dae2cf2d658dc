"""Turning the failures of tokenizer libraries into errors that name the file."""

import contextlib
from collections.abc import Iterator

from inferloom.errors import InferloomError, ModelFileError


@contextlib.contextmanager
def blaming_file(source: str) -> Iterator[None]:
    """Report whatever a library raises while it builds a tokenizer as damage in `source`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, InferloomError):
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        raise ModelFileError(f"The tokenizer of {source} is damaged: {error!s:.300}") from None
