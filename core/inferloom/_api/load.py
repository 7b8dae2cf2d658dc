"""Assembles a model from its checkpoint, tokenizer, backend and engine."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from inferloom import sources
from inferloom._api import backend_choice
from inferloom._api.adapters import check_names, load_adapters
from inferloom._api.model import Model
from inferloom._cache_dir.folder import Folder
from inferloom._cache_dir.identity import Unidentifiable, program_identity
from inferloom._engine import sizing
from inferloom._engine.disk import DiskCache
from inferloom._engine.engine import Engine
from inferloom._engine.memory import Memory
from inferloom._engine.scheduler import Scheduler
from inferloom._graph.architecture import Outputs
from inferloom._graph.builder import Graph
from inferloom._graph.planning import DECODER, ENCODER, make_plan
from inferloom._jobs.setup import Setup
from inferloom._options.generation import without_lost_options
from inferloom._options.makers import makers_defaults, makers_rules
from inferloom._options.option import Option, resolve
from inferloom.backend import CACHE_TYPES, Settings
from inferloom.errors import ContextOverflow, InvalidInput, PluginError
from inferloom.loader import Progress
from inferloom.registry import discover
from inferloom.results import ModelInfo
from inferloom.tokenizer import Tokenizer

MAX_CONTEXT = 1 << 24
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

_log = logging.getLogger("inferloom.loading")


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
    context, cache_tokens = checked["context"], checked["cache_tokens"]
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
    options = registry.options
    backends = backend_choice.candidates(backend, registry)
    checkpoint = sources.open_checkpoint(
        source,
        registry,
        revision=revision,
        quantize=quantize,
        overrides=overrides,
        progress=progress,
    )
    graph, outputs = sources.build_graph(checkpoint, registry, context=context)
    changes, by_name = load_adapters(adapters or {}, checkpoint, graph, registry, progress)
    decoder_context = context or outputs.decoder_context_length
    context = _settle_context(context, graph, outputs)
    decoder_context = min(decoder_context or context, MAX_CONTEXT)
    longest = max(context, decoder_context)
    defaults = _checked_defaults(outputs, options, checkpoint.architecture or "")
    defaults |= makers_defaults(checkpoint, options, registry.samplers)
    vocabulary = checkpoint.vocabulary
    tokenizer = None if vocabulary is None else sources.open_tokenizer(vocabulary, registry)

    if cache_tokens is not None:  # before any backend spends time on the weights
        sizing.check_cache_tokens(make_plan(graph, outputs), longest, cache_tokens)
    compiled = backend_choice.compile_on_first(
        backends,
        graph,
        outputs,
        settings,
        registry,
        saves_pages=folder is not None,
        adapters=changes,
    )
    plan, program = compiled.plan, compiled.program
    try:
        token_limit = graph.table_rows(graph.tokens) or 1
        sizes = sizing.CacheSizes.of(plan, settings, longest)
        info = ModelInfo(
            source=checkpoint.source,
            architecture=checkpoint.architecture or "",
            backend=compiled.backend.name,
            device=program.device,
            jobs=outputs.jobs,
            parallel=checked["parallel"],
            context=context,
            vocabulary_size=token_limit if outputs.logits is None else outputs.logits.width,
            embedding_width=outputs.embedding_width,
            is_encoder_decoder=ENCODER in plan.routines,
            parameters=sum(t.row_count * t.columns for t in checkpoint.tensors.values()),
            weight_bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
            cache_type_k=settings.key_type,
            cache_type_v=settings.value_type,
            cache_bytes_per_token=sizes.full_per_token,
            cache_bytes_per_sequence=sizes.per_sequence,
            decoder_context=decoder_context if ENCODER in plan.routines else None,
            labels=outputs.classifier.labels if outputs.classifier else (),
            prompt_names=tuple(outputs.sentences.prompts),
            adapters=tuple(by_name),
        )
        limits = sizing.make_limits(
            plan,
            vocabulary_size=info.vocabulary_size,
            parallel=info.parallel,
            step_tokens=checked["step_tokens"] or program.step_tokens,
            stage_counts=compiled.stages.counts,
        )
        memory = sizing.make_memory(
            plan,
            program,
            sizes,
            limits,
            context=longest,
            cache_tokens=cache_tokens,
            mapped_bytes=info.weight_bytes if settings.mapped else 0,
        )
        if folder is not None:
            memory.disk = _disk_cache(folder, compiled, settings, memory)
        setup = Setup(
            info=info,
            routines=frozenset(plan.routines),
            token_limit=token_limit,
            decoder_start_token=outputs.decoder_start_token,
            pooling=outputs.pooling,
            normalize=outputs.normalize,
            sentences=outputs.sentences,
            classifier=outputs.classifier,
            pair_prompt=outputs.pair_prompt,
            encodes_chats=outputs.encodes_chats,
            decoder_rules=makers_rules(checkpoint),
            adapters=by_name,
            options=options,
            defaults=defaults,
            samplers={
                name: without_lost_options(kind, options)
                for name, kind in registry.samplers.items()
            },
            found_tokenizer=tokenizer,
            template_source=chat_template,
            reply_formats=registry.reply_formats.tiers(),
        )
        return Model(setup, Engine(program, Scheduler(memory, limits), compiled.stages))
    except BaseException:
        program.close()
        raise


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


def _disk_cache(
    folder: Folder, compiled: backend_choice.Compiled, settings: Settings, memory: Memory
) -> DiskCache | None:
    plan, program = compiled.plan, compiled.program
    if DECODER not in plan.routines or ENCODER in plan.routines:
        _log.warning("cache_dir is not used, because a model with an encoder keeps no prefixes.")
        return None
    try:
        identity = program_identity(compiled.backend.name, program, plan, settings)
    except Unidentifiable as cause:
        _log.warning("cache_dir is not used until the next start, because %s.", cause)
        return None
    return DiskCache(folder, identity, program, list(memory.groups.values()))


def _checked_defaults(outputs: Outputs, options: Mapping[str, Option], name: str) -> dict[str, Any]:
    try:
        return resolve(options, outputs.defaults)
    except InvalidInput as error:
        raise PluginError(f"The defaults of the architecture {name!r}: {error}") from None


def _cache_type(name: str, value: str) -> str:
    if str(value).lower() not in CACHE_TYPES:
        raise InvalidInput(f"{name}={value!r} is not one of {', '.join(CACHE_TYPES)}.")
    return value.lower()


def _settle_context(asked: int | None, graph: Graph, outputs: Outputs) -> int:
    positions = graph.table_rows(graph.positions)
    if asked is None:
        return min(outputs.context_length, positions or MAX_CONTEXT, MAX_CONTEXT)
    if positions is not None and asked > positions:
        raise ContextOverflow(
            f"context={asked:,} is more than the {positions:,} positions that this model has."
        )
    if asked > outputs.context_length:
        _log.warning(
            "context=%d is more than the %d that the model was made for; long inputs may suffer.",
            asked,
            outputs.context_length,
        )
    return asked
