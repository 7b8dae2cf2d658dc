"""Assembles a model from its checkpoint, tokenizer, backend, scheduler and drafter."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from inferloom import sources
from inferloom._api import backend_choice
from inferloom._api.adapters import load_adapters
from inferloom._cache_dir.folder import Folder
from inferloom._cache_dir.identity import Unidentifiable, program_identity
from inferloom._drafts import prediction_head
from inferloom._drafts.lookup import PromptLookup
from inferloom._drafts.model import DraftModel
from inferloom._engine import sizing
from inferloom._engine.disk import DiskCache
from inferloom._engine.drafting import Drafting
from inferloom._engine.memory import Memory
from inferloom._engine.runner import Runner
from inferloom._engine.scheduler import Scheduler
from inferloom._graph.architecture import Outputs
from inferloom._graph.builder import Graph
from inferloom._graph.features import TOP_K, WHOLE_ROWS
from inferloom._graph.planning import DECODER, ENCODER, make_plan
from inferloom._graph.prediction_head import PredictionHead, add_prediction_head
from inferloom._jobs.setup import Setup
from inferloom._options.generation import without_lost_options
from inferloom._options.makers import makers_defaults, makers_rules
from inferloom._options.option import Option, resolve
from inferloom.backend import Settings
from inferloom.drafts import DrafterContext
from inferloom.errors import ContextOverflow, InvalidInput, PluginError
from inferloom.loader import Progress
from inferloom.registry import Registry
from inferloom.results import ModelInfo

MAX_CONTEXT = 1 << 24

_log = logging.getLogger("inferloom.loading")


@attrs.frozen(kw_only=True)
class Host:
    """Where and how a model runs, which its draft model shares."""

    registry: Registry
    backend: str
    settings: Settings
    load_options: Mapping[str, Any]
    """The checked values of `context`, `cache_tokens`, `parallel` and `step_tokens`."""
    progress: Progress | None


class Draft(NamedTuple):
    source: sources.Source
    """Or the name of a drafter."""
    quantize: str | None


def assemble(
    host: Host,
    source: sources.Source,
    *,
    revision: str | None = None,
    quantize: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    adapters: Mapping[str, sources.Source] | None = None,
    chat_template: str | None = None,
    folder: Folder | None = None,
    draft: Draft | None = None,
) -> tuple[Setup, Runner]:
    registry, settings, progress = host.registry, host.settings, host.progress
    context, cache_tokens = host.load_options["context"], host.load_options["cache_tokens"]
    options = registry.options
    backends = backend_choice.candidates(host.backend, registry)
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

    head = None
    if draft is not None and draft.source == prediction_head.NAME:
        head = _prediction_head(graph, outputs, checkpoint.source)
    if cache_tokens is not None:  # before any backend spends time on the weights
        sizing.check_cache_tokens(make_plan(graph, outputs, prediction=head), longest, cache_tokens)
    token_limit = graph.table_rows(graph.tokens) or 1
    vocabulary_size = token_limit if outputs.logits is None else outputs.logits.width
    if draft is not None:
        if outputs.logits is None:
            raise InvalidInput(f"{checkpoint.source} does not generate, so it takes no draft.")
        defaults["speculate"] = True
    with contextlib.ExitStack() as unless_done:
        target = DrafterContext(tokenizer=tokenizer, vocabulary_size=vocabulary_size)
        is_decoder = outputs.decoder_start_token is None
        drafting = _drafting(host, draft, head, target, is_decoder=is_decoder)
        unless_done.callback(drafting.close)
        compiled = backend_choice.compile_on_first(
            backends,
            graph,
            outputs,
            settings,
            registry,
            saves_pages=folder is not None,
            adapters=changes,
            prediction=head,
        )
        plan, program = compiled.plan, compiled.program
        unless_done.callback(program.close)
        sizes = sizing.CacheSizes.of(plan, settings, longest)
        info = ModelInfo(
            source=checkpoint.source,
            architecture=checkpoint.architecture or "",
            backend=compiled.backend.name,
            device=program.device,
            jobs=outputs.jobs,
            parallel=host.load_options["parallel"],
            context=context,
            vocabulary_size=vocabulary_size,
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
            step_tokens=host.load_options["step_tokens"] or program.step_tokens,
            stage_counts=compiled.stages.counts,
            has_whole_rows=WHOLE_ROWS in compiled.backend.features,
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
            has_top_k=TOP_K in compiled.backend.features,
            found_tokenizer=tokenizer,
            template_source=chat_template,
            reply_formats=registry.reply_formats.tiers(),
        )
        unless_done.pop_all()
    return setup, Runner(program, Scheduler(memory, limits), compiled.stages, drafting)


def _prediction_head(graph: Graph, outputs: Outputs, source: str) -> PredictionHead:
    if outputs.prediction_head is None or outputs.states is None:
        raise InvalidInput(
            f"{source} has no multi-token prediction head, which draft={prediction_head.NAME!r} "
            "needs. Some GGUF files are published without it."
        )
    return add_prediction_head(graph, outputs)


def _drafting(
    host: Host,
    draft: Draft | None,
    head: PredictionHead | None,
    target: DrafterContext,
    *,
    is_decoder: bool,
) -> Drafting:
    size = target.vocabulary_size
    if draft is None:
        return Drafting("prompt lookup", PromptLookup(), size)
    if head is not None:
        return Drafting(prediction_head.NAME, prediction_head.HeadDrafter(head.relay), size)
    if isinstance(name := draft.source, str) and name in host.registry.drafters:
        return Drafting(name, host.registry.drafters[name].create(target), size)
    if not is_decoder:
        raise InvalidInput("An encoder-decoder takes no draft model. speculate=True works for it.")
    setup, runner = assemble(host, draft.source, quantize=draft.quantize)
    try:
        return Drafting(setup.info.source, DraftModel(setup, runner, target), size)
    except BaseException:
        runner.close()
        raise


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
