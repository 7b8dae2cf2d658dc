"""The flags about an input's tokens, and showing tokens to people."""

from collections.abc import Iterator, Sequence

import click

from inferloom import Tokenizer
from inferloom_command_kit import note, one_line

verbose_prompt_flag = click.option(
    "--verbose-prompt", is_flag=True, help="Show each input's tokens on stderr."
)
truncate_flag = click.option(
    "--truncate", is_flag=True, help="Cut a text that is too long, where it would be an error."
)


def _piece(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. A byte that is only part of a character becomes a lone surrogate."""
    return tokenizer.token_bytes(token, show_special=True).decode(errors="surrogateescape")


def token_lines(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[str]:
    for token in tokens:
        shown = one_line(_piece(tokenizer, token)).replace("\t", "\\t")
        yield f"{token:6} -> '{shown}'"


def note_tokens(tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
    note("\n".join([f"{len(tokens)} tokens in the prompt:", *token_lines(tokenizer, tokens)]))
