"""The `tokenize` command."""

import json
import re

import click

import inferloom
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom_command_kit import (
    ModelOptions,
    command,
    download_bar,
    json_flag,
    model_flags,
    print_json,
    print_line,
)
from inferloom_commands._prompts import prompt_flags
from inferloom_commands._tokens import token_lines


def build(registry: Registry) -> click.Command:
    @command(
        "tokenize",
        '-m HuggingFaceTB/SmolLM2-135M-Instruct -p "Hello, world"',
        '-m HuggingFaceTB/SmolLM2-135M-Instruct --decode -p "19556 28 905"',
    )
    @prompt_flags("text", required=True)
    @click.option("--ids", is_flag=True, help="Print only the ids, as a list.")
    @click.option("--count", is_flag=True, help="Print only the number of tokens.")
    @click.option("--decode", is_flag=True, help="Read token ids, and print their text.")
    @click.option(
        "--add-special/--no-add-special",
        " /--no-bos",
        default=True,
        help="Add the model's start and end tokens. On by default.",
    )
    @click.option(
        "--parse-special/--no-parse-special",
        help="Read the text of a control token as that token. Off by default.",
    )
    @json_flag
    @model_flags(quantize=False, running=False)
    def tokenize(
        model_options: ModelOptions,
        texts: list[str],
        ids: bool,
        count: bool,
        decode: bool,
        add_special: bool,
        parse_special: bool,
        as_json: bool,
    ) -> None:
        """Print each token of a text with its id. No weights are read or downloaded.

        -m may also be a tokenizer's file or a vocabulary-only GGUF.
        """
        if ids + count + decode > 1:
            raise click.UsageError("Give only one of --ids, --count and --decode.")
        with download_bar() as progress:
            tokenizer = inferloom.load_tokenizer(
                model_options.source,
                progress=progress,
                plugins=registry.extras,
                **model_options.keywords,
            )
        for text in texts:
            if decode:
                tokens = _token_ids(text, len(tokenizer))
                text = tokenizer.decode(tokens, show_special=True)
            else:
                tokens = tokenizer.encode(
                    text, add_special=add_special, parse_special=parse_special
                )

            if as_json:
                print_json(
                    {"tokens": tokens, "count": len(tokens)} | ({"text": text} if decode else {})
                )
            elif decode:
                print_line(text)
            elif ids or count:
                print_line(json.dumps(tokens if ids else len(tokens)))
            else:
                print_line("\n".join(token_lines(tokenizer, tokens)))

    return tokenize


def _token_ids(text: str, size: int) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    for word in words:
        if not re.fullmatch("[0-9]{1,12}", word) or int(word) >= size:
            raise InvalidInput(
                f"{word!r:.40} is not a token id. This vocabulary's ids are 0 to {size - 1}."
            )
    return list(map(int, words))
