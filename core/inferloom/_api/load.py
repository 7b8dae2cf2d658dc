"""The entry points that load a model or a tokenizer, and the checks of their arguments."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from inferloom import sources
from inferloom._api.adapters import check_names
from inferloom._api.assembly import MAX_CONTEXT, Draft, Host, assemble
from inferloom._api.model import Model
from inferloom._cache_dir.folder import Folder
from inferloom._drafts import prediction_head
from inferloom._engine.engine import Engine
from inferloom._options.option import Option, resolve
from inferloom.backend import CACHE_TYPES, Settings
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom.registry import discover
from inferloom.tokenizer import Tokenizer

MAX_THREADS = 1024

_size = functools.partial(Option, type=int, minimum=1)
_OPTIONS = {
    option.name: option
    for option in (
        _size(name="context", help="Tokens in a sequence.", maximum=MAX_CONTEXT),
        _size(name="threads", help="Threads that compute.", maximum=MAX_THREADS),
        _size(name="cache_tokens", help="Tokens that all sequences together may hold."),
        _size(name="cache_dir_size", help="Bytes that cache_dir may take.", default=10 << 30),
        _size(name="parallel", help="Sequences that generate at once.", default=64),
        _size(name="step_tokens", help="Tokens in a step."),
        Option(name="mapped", type=bool, help="Leave the weights in files.", default=False),
    )
}


def load(
    source: sources.Source,
    *,
    revision: str | None = None,
    backend: str = "auto",
    quantize: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    progress: Progress | None = None,
    device: str | None = None,
    cache_type_k: str = "f16",
    cache_type_v: str = "f16",
    cache_tokens: int | None = None,
    parallel: int | None = None,
    step_tokens: int | None = None,
    chat_template: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[object] = (),
    mapped: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_dir_size: int | None = None,
    adapters: Mapping[str, sources.Source] | None = None,
    draft: sources.Source | None = None,
    draft_quantize: str | None = None,
) -> Model:
    """Load a GGUF file, a Hugging Face folder, a hub id, or `hub-id:Q4_K_M`."""
    given = {
        "context": context,
        "threads": threads,
        "cache_tokens": cache_tokens,
        "parallel": parallel,
        "step_tokens": step_tokens,
        "mapped": mapped,
        "cache_dir_size": cache_dir_size,
    }
    checked = resolve(_OPTIONS, given)
    settings = Settings(
        threads=checked["threads"],
        device=device,
        key_type=_cache_type("cache_type_k", cache_type_k),
        value_type=_cache_type("cache_type_v", cache_type_v),
        mapped=checked["mapped"],
    )
    if cache_dir is None and cache_dir_size is not None:
        raise InvalidInput("cache_dir_size= bounds a cache on disk, so it needs cache_dir=.")
    folder = None if cache_dir is None else Folder(cache_dir, checked["cache_dir_size"])
    check_names({} if adapters is None else adapters)
    registry = discover(plugins)
    is_drafter = isinstance(draft, str) and draft in (prediction_head.NAME, *registry.drafters)
    if draft_quantize is not None and (draft is None or is_drafter):
        raise InvalidInput("draft_quantize= is for a draft model, so it needs one as draft=.")
    host = Host(
        registry=registry,
        backend=backend,
        settings=settings,
        load_options=checked,
        progress=progress,
    )
    setup, runner = assemble(
        host,
        source,
        revision=revision,
        quantize=quantize,
        overrides=overrides,
        adapters=adapters,
        chat_template=chat_template,
        folder=folder,
        draft=None if draft is None else Draft(draft, draft_quantize),
    )
    return Model(setup, Engine(runner))


def load_tokenizer(
    source: sources.Source,
    *,
    revision: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    plugins: Iterable[object] = (),
) -> Tokenizer:
    """Load only the tokenizer of a model, a vocabulary-only GGUF or a tokenizer file."""
    registry = discover(plugins)
    vocabulary = sources.open_vocabulary(
        source, registry, revision=revision, overrides=overrides, progress=progress
    )
    return sources.open_tokenizer(vocabulary, registry)


def _cache_type(name: str, value: str) -> str:
    if str(value).lower() not in CACHE_TYPES:
        raise InvalidInput(f"{name}={value!r} is not one of {', '.join(CACHE_TYPES)}.")
    return value.lower()
