"""llama-server's flags that change nothing here. They are accepted, so that its scripts run."""

import logging
from collections.abc import Callable
from typing import Any

import click

_NO_VALUE: dict[str, Any] = {"is_flag": True, "default": None}
_VALUE: dict[str, Any] = {}
_OPTIONAL_VALUE: dict[str, Any] = {"is_flag": False, "flag_value": "on"}

_ALWAYS_ON = "it is always on"
_PER_MODEL = "every model serves all the jobs that it can do"
_MEMORY = "weights are copied into memory, unless --mapped is given"
_ONE_POOL = "-t sets all threads"

_FLAGS = (
    ("-ngl --gpu-layers --n-gpu-layers", _VALUE, "--backend and --device place the whole model"),
    ("-fa --flash-attn", _OPTIONAL_VALUE, "attention has one implementation"),
    ("-b --batch-size", _VALUE, "-ub sets the size of a step"),
    ("-tb --threads-batch", _VALUE, _ONE_POOL),
    ("--threads-http", _VALUE, _ONE_POOL),
    ("--cache-reuse", _VALUE, "prompts that start alike always share the KV cache"),
    ("--jinja", _NO_VALUE, _ALWAYS_ON),
    ("--metrics", _NO_VALUE, _ALWAYS_ON),
    ("-cb --cont-batching", _NO_VALUE, _ALWAYS_ON),
    ("-kvu --kv-unified", _NO_VALUE, _ALWAYS_ON),
    ("--embedding --embeddings", _NO_VALUE, _PER_MODEL),
    ("--rerank --reranking", _NO_VALUE, _PER_MODEL),
    ("--mlock", _NO_VALUE, _MEMORY),
    ("--no-mmap", _NO_VALUE, _MEMORY),
    ("--log-disable", _NO_VALUE, "INFERLOOM_LOG sets what is logged"),
    ("--no-warmup", _NO_VALUE, "there is no warm-up"),
    ("--no-context-shift", _NO_VALUE, "the context never shifts"),
)

_log = logging.getLogger("inferloom.server")


def ignored_flags(function: Callable[..., None]) -> Callable[..., None]:
    for aliases, kind, reason in _FLAGS:
        names = aliases.split()
        notice = _notice(" / ".join(names), reason)
        flag = click.option(*names, hidden=True, expose_value=False, callback=notice, **kind)
        function = flag(function)
    return function


def _notice(flag: str, reason: str) -> Callable[[click.Context, click.Parameter, Any], None]:
    def notice(context: click.Context, parameter: click.Parameter, value: Any) -> None:
        if value is not None:
            _log.warning("%s changes nothing here: %s.", flag, reason)

    return notice
