"""From a source to a checked graph: the steps that `load` and commands like `convert` share."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from inferloom._adapters.low_rank import EMBEDDING, HEAD, LowRank, is_adapter
from inferloom._adapters.naming import changes_for
from inferloom._adapters.placing import merged
from inferloom._checkpoint.absent import AbsentTensors
from inferloom._checkpoint.checkpoint import Checkpoint, Vocabulary
from inferloom._checkpoint.weights import Weights
from inferloom._graph.architecture import Architecture, Outputs
from inferloom._graph.builder import Graph
from inferloom.errors import InvalidInput, ModelFileError, PluginError, UnsupportedModel
from inferloom.loader import LoadRequest, Progress
from inferloom.registry import Catalog, Registry
from inferloom.tensor import F32, WeightType
from inferloom.tokenizer import Tokenizer
from inferloom.tokenizer._base import load_picklable

__all__ = [
    "Source",
    "build_graph",
    "open_adapter",
    "open_checkpoint",
    "open_tokenizer",
    "open_untranslated",
]

Source: TypeAlias = str | os.PathLike[str] | Checkpoint

_log = logging.getLogger("inferloom.loading")


def open_checkpoint(
    source: Source,
    registry: Registry,
    *,
    revision: str | None = None,
    quantize: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    merge: Iterable[Source] = (),
) -> Checkpoint:
    """Open a source as a lazy view under GGUF's keys and tensor names, with adapters merged in."""
    recipe = None
    if quantize is not None:
        recipe = registry.quantizations.require(str(quantize).upper(), InvalidInput)
    check = functools.partial(_check_model, registry=registry, overrides=overrides or {})
    checkpoint = _open(source, registry, revision=revision, progress=progress, check=check)
    if is_adapter(checkpoint):
        raise UnsupportedModel(
            f"{checkpoint.source} is an adapter, not a whole model. Load its base model, and give "
            "this one to adapters=."
        )
    if checkpoint.architecture is None:
        checkpoint = _translate(checkpoint, registry)
    _check_overrides(checkpoint, overrides or {})
    checkpoint = _overridden(checkpoint, overrides or {})
    for each in filter(None, [checkpoint.fixed_adapter, *merge]):
        checkpoint = _merged(checkpoint, open_adapter(each, registry, progress=progress), registry)
    return checkpoint if recipe is None else recipe.apply(checkpoint)


def open_adapter(
    source: Source, registry: Registry, *, progress: Progress | None = None
) -> Checkpoint:
    """Open a LoRA adapter under its own tensor names."""
    return _open(source, registry, progress=progress, adapter_only=True)


def adapter_changes(
    base: Checkpoint, adapter: Checkpoint, registry: Registry
) -> dict[str, LowRank]:
    open_settings = functools.partial(_open, registry=registry, vocabulary_only=True)
    return changes_for(base, adapter, _supported_architecture(base, registry), open_settings)


def half_type(registry: Registry) -> WeightType:
    return registry.weight_types.get("F16", F32)


def _merged(base: Checkpoint, adapter: Checkpoint, registry: Registry) -> Checkpoint:
    changes = adapter_changes(base, adapter, registry)
    if HEAD not in base.tensors and changes.keys() & {EMBEDDING, HEAD}:
        outputs = build_graph(base, registry)[1]
        if outputs.logits is not None and outputs.decoder_start_token is None:
            base = base.with_tensors({HEAD: base.tensors[EMBEDDING]})
        elif outputs.logits is not None or HEAD in changes:
            raise UnsupportedModel(
                f"{adapter.source} changes one use of a table that {base.source} shares, so it "
                "cannot be merged. Give it to adapters=."
            )
    return attrs.evolve(merged(base, changes, half_type(registry)), fixed_adapter=None)


def open_untranslated(
    source: Source, registry: Registry, *, revision: str | None = None
) -> Checkpoint:
    """Open a source under its own keys and tensor names, which needs no architecture."""
    return _open(source, registry, revision=revision)


def open_vocabulary(
    source: Source,
    registry: Registry,
    *,
    revision: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Vocabulary:
    check = functools.partial(_check_tokenizer, registry=registry, overrides=overrides or {})
    checkpoint = _open(
        source, registry, revision=revision, progress=progress, vocabulary_only=True, check=check
    )
    _check_overrides(checkpoint, overrides or {})
    vocabulary = _overridden(checkpoint, overrides or {}).vocabulary
    if vocabulary is None:
        raise ModelFileError(f"{checkpoint.source} holds no tokenizer.")
    return vocabulary


def open_tokenizer(vocabulary: Vocabulary, registry: Registry) -> Tokenizer:
    for kind in registry.tokenizers.values():
        if (tokenizer := load_picklable(kind, vocabulary)) is not None:
            return tokenizer
    declared = vocabulary.metadata.get("tokenizer.ggml.model")
    which = "" if declared is None else f" {declared!r:.80}"
    raise UnsupportedModel(
        f"No plugin reads the tokenizer{which} of {vocabulary.source}. "
        + registry.tokenizers.listing()
    )


def build_graph(
    checkpoint: Checkpoint, registry: Registry, *, context: int | None = None
) -> tuple[Graph, Outputs]:
    """Run the architecture over the checkpoint, which checks every shape and reads no matrix."""
    architecture = _supported_architecture(checkpoint, registry)
    name = architecture.name
    if not checkpoint.tensors:
        raise ModelFileError(f"{checkpoint.source} holds no weights, only metadata.")
    graph = Graph(context=context, plugin_ops=registry.ops)
    weights = Weights(checkpoint)
    outputs = architecture.build(graph, weights, checkpoint.config)
    if not (isinstance(outputs, Outputs) and outputs.jobs and outputs.context_length > 0):
        raise PluginError(
            f"The build function of {name!r} must return Outputs with a context_length and one of "
            f"logits, states, relevance and classifier, not {outputs!r:.80}."
        )
    unused = [
        tensor
        for tensor in weights.unused()
        if not any(re.fullmatch(pattern, tensor) for pattern in outputs.ignorable)
    ]
    if unused:
        shown = ", ".join(repr(tensor) for tensor in unused[:5])
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        raise UnsupportedModel(
            f"{checkpoint.source} has tensors that the architecture {name!r} does not use: "
            f"{shown}{more}. Running without them would give wrong answers."
        )
    return graph, outputs


def _open(
    source: Source,
    registry: Registry,
    *,
    revision: str | None = None,
    progress: Progress | None = None,
    vocabulary_only: bool = False,
    adapter_only: bool = False,
    check: Callable[[Checkpoint], None] | None = None,
) -> Checkpoint:
    """`check` is given the model without its weights, if a loader asks before it fetches them."""
    if not isinstance(revision, str | None):
        raise InvalidInput(f"revision= is a commit, branch or tag, not {revision!r:.80}.")
    if isinstance(source, Checkpoint):
        if revision is not None:
            raise _no_revisions(source.source, "a checkpoint that is open already")
        return source
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(f"A model's source is a path or a hub id, not {source!r:.80}.")
    name = os.fspath(source)
    if not name or "\0" in name:
        raise InvalidInput(f"A model's source is a path or a hub id, not {name!r:.80}.")
    loaders = sorted(registry.loaders.values(), key=lambda loader: -loader.priority)
    wanted: dict[str, Any] = {"vocabulary_only": vocabulary_only, "adapter_only": adapter_only}
    open_other = functools.partial(
        _open, registry=registry, progress=progress, check=check, **wanted
    )

    def check_small_files(path: str) -> None:
        if check is not None:
            with _only_refusals():
                found = _open(path, registry, vocabulary_only=True)
                vocabulary = found.vocabulary and attrs.evolve(found.vocabulary, source=name)
                check(
                    attrs.evolve(found, source=name, vocabulary=vocabulary, tensors=AbsentTensors())
                )

    try:
        name = os.path.expanduser(name)  # noqa: PTH111 (a Path would rewrite a hub id)
        for loader in loaders:
            if loader.accepts(name):
                if revision is not None and not loader.has_revisions:
                    raise _no_revisions(name, loader.description)
                request = LoadRequest(
                    source=name,
                    weight_types=registry.weight_types,
                    open=open_other,
                    check=check_small_files,
                    revision=revision,
                    progress=progress,
                    **wanted,
                )
                return loader.load(request)
        problem = "is no model that can be read" if Path(name).exists() else "does not exist"
    except OSError as error:
        raise ModelFileError(f"Cannot read {name}: {error.strerror or error}.") from error
    kinds = "; or ".join(loader.description for loader in loaders)
    raise ModelFileError(f"{name} {problem}. A source is {kinds}.")


def _no_revisions(source: str, kind: str) -> InvalidInput:
    return InvalidInput(f"{source} is {kind}, which has no revisions. Leave out revision=.")


def _check_model(settings: Checkpoint, registry: Registry, overrides: Mapping[str, Any]) -> None:
    """Take the steps of a load as far as they go without tensors."""
    with _only_refusals():
        view = _translate(settings, registry) if settings.architecture is None else settings
        view = _overridden(view, overrides)
        architecture = _supported_architecture(view, registry)
        architecture.build(Graph(plugin_ops=registry.ops), Weights(view), view.config)
    _check_tokenizer(settings, registry, overrides)


def _check_tokenizer(
    settings: Checkpoint, registry: Registry, overrides: Mapping[str, Any]
) -> None:
    if vocabulary := _overridden(settings, overrides).vocabulary:
        open_tokenizer(vocabulary, registry)


@contextlib.contextmanager
def _only_refusals() -> Iterator[None]:
    """Any other failure may come of what is not downloaded yet. If not, the load meets it again."""
    try:
        yield
    except UnsupportedModel:
        raise
    except Exception as error:
        _log.debug("The check before the download ended at %r.", error)


def _supported_architecture(checkpoint: Checkpoint, registry: Registry) -> Architecture:
    name = checkpoint.architecture or ""
    if name not in registry.architectures:
        raise _unknown_architecture(checkpoint, f"the architecture {name!r:.80}", registry)
    if checkpoint.unsupported is not None:
        raise UnsupportedModel(f"{checkpoint.source} cannot be run: {checkpoint.unsupported}.")
    return registry.architectures[name]


def _translate(checkpoint: Checkpoint, registry: Registry) -> Checkpoint:
    if checkpoint.folder is None:
        raise ModelFileError(f"{checkpoint.source} does not name its 'general.architecture'.")
    architecture = _architecture_of_folder(checkpoint, registry)
    if architecture.from_huggingface is None:
        raise UnsupportedModel(
            f"The architecture {architecture.name!r} loads only from GGUF, not from a folder."
        )
    view = architecture.from_huggingface(checkpoint)
    if not isinstance(view, Checkpoint) or view.architecture is None:
        raise PluginError(
            f"from_huggingface of {architecture.name!r} must return what translate(...) gives."
        )
    return attrs.evolve(view, untranslated=checkpoint, fixed_adapter=checkpoint.fixed_adapter)


def _architecture_of_folder(checkpoint: Checkpoint, registry: Registry) -> Architecture:
    config = checkpoint.metadata
    model_type = config.get("model_type")
    claims = _best_claims(config, registry.architectures)
    if not claims and model_type is None:
        raise ModelFileError(f"The config.json of {checkpoint.source} names no 'model_type'.")
    if not claims:
        raise _unknown_architecture(checkpoint, f"the model_type {model_type!r:.80}", registry)
    if len(names := sorted({each.name for each in claims})) > 1:
        raise UnsupportedModel(
            f"{checkpoint.source} is claimed by the architectures {' and '.join(names)}. "
            "Remove the plugin that you do not want."
        )
    return registry.architectures[claims[0].name]


def _best_claims(config: Mapping[str, Any], known: Catalog[Architecture]) -> list[Architecture]:
    """Precedence decides first, and then `recognizes` wins over `model_types`."""
    for rivals in known.tiers():
        claims = [each for each in rivals if each.recognizes and each.recognizes(config)]
        if claims := claims or [e for e in rivals if config.get("model_type") in e.model_types]:
            return claims
    return []


def _unknown_architecture(
    checkpoint: Checkpoint, description: str, registry: Registry
) -> UnsupportedModel:
    return UnsupportedModel(
        f"{checkpoint.source} has {description}, for which no plugin is installed. "
        f"{registry.architectures.listing()} docs/plugins/architecture.md shows how to add one."
    )


def _check_overrides(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
    # A folder that is opened only for its tokenizer has no architecture.
    prefixes = tuple(f"{x}." for x in ("general", "tokenizer", checkpoint.architecture) if x)
    for key in overrides:
        if not str(key).startswith(prefixes):
            raise InvalidInput(
                f"The override {key!r} can have no effect: keys start with {', '.join(prefixes)}"
            )
        if key not in checkpoint.metadata and not key.startswith("tokenizer."):
            _log.warning("The override %r is not among the model's keys; it is added.", key)


def _overridden(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    if not overrides:
        return checkpoint
    vocabulary = checkpoint.vocabulary
    if vocabulary is not None:
        own = {key: value for key, value in overrides.items() if key.startswith("tokenizer.")}
        vocabulary = attrs.evolve(vocabulary, metadata={**vocabulary.metadata, **own})
    metadata = {**checkpoint.metadata, **overrides}
    return attrs.evolve(checkpoint, metadata=metadata, vocabulary=vocabulary)
