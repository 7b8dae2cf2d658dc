"""The flags that make a server's `Settings`."""

import re
import typing
from collections.abc import Sequence
from typing import Any

import click

import inferloom_files as files
from inferloom import Pooling
from inferloom_command_kit import bundle
from inferloom_server import _settings
from inferloom_server._settings import Settings

_POSITIVE = click.IntRange(min=1)


class _Keys(click.types.StringParamType):
    envvar_list_splitter = ","  # click splits at whitespace, which would cut up a passphrase


def _make(
    api_key: Sequence[str],
    api_key_file: str | None,
    cors_origins: Sequence[str],
    pooling: Any,
    **others: Any,
) -> Settings:
    keys = _items(api_key)
    if api_key_file is not None:
        lines = (line.strip() for line in files.read_text(api_key_file).splitlines())
        keys += tuple(line for line in lines if line and not line.startswith("#"))
    if not keys and (api_key or api_key_file is not None):
        raise click.UsageError("The API key is empty, which would leave the server open.")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise click.UsageError("An API key must be printable ASCII, as it travels in a header.")
    origins = tuple(origin.removesuffix("/") for origin in _items(cors_origins))
    for origin in origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+", origin):
            raise click.UsageError(f"{origin!r} is not * or an origin such as https://example.org.")
    # llama-server needs `rank` to rerank. Here a reranker does so without it.
    pooling = None if pooling == "rank" else pooling
    return Settings(api_keys=keys, origins=origins, pooling=pooling, **others)


def _items(lists: Sequence[str]) -> tuple[str, ...]:
    return tuple(item.strip() for text in lists for item in text.split(",") if item.strip())


settings_flags = bundle(
    "settings",
    _make,
    click.option(
        "--api-key",
        type=_Keys(),
        multiple=True,
        envvar=["INFERLOOM_API_KEY", "LLAMA_API_KEY"],
        metavar="KEY,...",
        help="Serve only requests with one of these keys. Also read from INFERLOOM_API_KEY.",
    ),
    click.option("--api-key-file", metavar="FILE", help="A file with one key on each line."),
    click.option(
        "--cors-origins",
        multiple=True,
        metavar="ORIGIN,...",
        help="Let the pages of these sites call the server; * is any site.",
    ),
    click.option(
        "--max-requests",
        type=_POSITIVE,
        default=_settings.DEFAULT_MAX_REQUESTS,
        show_default=True,
        metavar="N",
        help="The most requests that run or wait; further ones get a 429.",
    ),
    click.option(
        "--max-body-bytes",
        type=_POSITIVE,
        default=_settings.DEFAULT_MAX_BODY_BYTES,
        show_default=True,
        metavar="N",
        help="The largest request.",
    ),
    click.option(
        "-to",
        "--timeout",
        type=click.IntRange(1, 86_400),
        default=_settings.DEFAULT_TIMEOUT,
        show_default=True,
        metavar="SECONDS",
        help="How long a client may take to send its headers or its body, or stop reading.",
    ),
    click.option(
        "--sse-ping-interval",
        "keep_alive_seconds",
        type=click.IntRange(-1, 86_400),
        default=_settings.DEFAULT_KEEP_ALIVE,
        callback=lambda context, flag, seconds: max(seconds, 0),
        show_default=True,
        metavar="SECONDS",
        help="Send a keep-alive when a stream has been silent for so long; -1 is never.",
    ),
    click.option(
        "--prefill-assistant/--no-prefill-assistant",
        "prefills",
        help="In chat completions, continue a last message that is the assistant's.",
    ),
    click.option("--webui/--no-webui", "page", default=True, help="Serve the page at /."),
    click.option(
        "--truncate",
        is_flag=True,
        help="Cut a text to embed, rerank or classify that is too long, unless a request says.",
    ),
    click.option(
        "--pooling",
        type=click.Choice([*typing.get_args(Pooling), "none", "rank"]),
        help="How tokens become one embedding.  [default: the model's]",
    ),
    click.option(
        "--embd-normalize",
        type=click.IntRange(min=-1),
        default=_settings.EUCLIDEAN,
        show_default=True,
        metavar="N",
        help="The norm of embeddings, as in the embed command.",
    ),
)
