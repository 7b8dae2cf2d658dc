"""The models of a comparison, all opened and checked before the first of them runs."""

import collections
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from inferloom import Tokenizer, sources
from inferloom.backend import CACHE_TYPES
from inferloom.errors import InvalidInput
from inferloom.registry import Registry, discover
from inferloom.tensor import F32
from inferloom_calibration import Calibration
from inferloom_perplexity._identity import open_weights
from inferloom_perplexity._perplexity import no_perplexity


@attrs.frozen(kw_only=True)
class Variant:
    """One model of a comparison: the base, or a candidate."""

    name: str
    source: str
    load_options: Mapping[str, Any]

    calibration: Calibration | None = None
    """Set if its `quantize` is to be calibrated."""


def list_variants(
    sources: Iterable[str | os.PathLike[str]],
    quantize: Iterable[str],
    cache_types: Iterable[str],
    load_options: Mapping[str, Any],
) -> list[Variant]:
    """The base, the other sources, then the base under each `quantize` and cache type."""
    paths = list(map(_path, sources))
    short_names = [Path(path).name or path for path in paths]
    names = short_names if len(set(short_names)) == len(set(paths)) else paths
    entries = [
        (name, path, _own_options(path, paths[0], load_options))
        for name, path in zip(names, paths, strict=True)
    ]
    quantizations = discover(load_options.get("plugins", ())).quantizations
    for name in (str(name).upper() for name in quantize):
        quantizations.require(name, InvalidInput)
        entries.append((name, paths[0], {"quantize": name}))
    for name in (str(name).lower() for name in cache_types):
        entries.append((f"cache {name}", paths[0], _cache_options(name)))
    if len(entries) < 2:
        raise InvalidInput(
            "There is nothing to compare. Give another model, a quantization or a cache type."
        )
    return [
        Variant(name=name, source=path, load_options={**load_options, **options})
        for name, path, options in entries
    ]


def calibrated_variants(
    variants: list[Variant],
    calibrate: bool | str | os.PathLike[str],
    imatrix: str | os.PathLike[str] | None,
) -> list[Variant]:
    """A calibrated twin of each variant that quantizes the base."""
    if not isinstance(calibrate, bool | str | os.PathLike):
        raise InvalidInput(f"calibrate= takes a text's path, True or False, not {calibrate!r:.80}.")
    if calibrate is False and imatrix is None:
        return []
    if calibrate is not False and imatrix is not None:
        raise InvalidInput("Give either calibrate= or imatrix=, not both.")
    recipes = [each for each in variants if each.load_options.get("quantize")]
    if not recipes:
        raise InvalidInput("Calibration needs the types to calibrate, as quantize=.")
    text = None if isinstance(calibrate, bool) else Path(calibrate)
    importance = None if imatrix is None else Path(imatrix)
    for path in filter(None, (text, importance)):
        if not path.is_file():
            raise InvalidInput(f"Cannot calibrate with {path}: there is no such file.")
    return [
        attrs.evolve(
            each,
            name=f"{each.name} {'with imatrix' if importance else 'calibrated'}",
            calibration=Calibration(
                quantize=each.load_options["quantize"], text=text, importance=importance
            ),
        )
        for each in recipes
    ]


def tensor_types(variant: Variant) -> dict[str, int]:
    """How many tensors have each type, the commonest first."""
    checkpoint = open_weights(variant.source, variant.load_options)
    if quantize := variant.load_options.get("quantize"):
        recipes = discover(variant.load_options.get("plugins", ())).quantizations
        # As floats, so that the recipe does not warn again of a source that is quantized already.
        floats = {
            name: tensor.converted(F32)
            for name, tensor in checkpoint.tensors.items()
            if tensor.type.block_size > 1
        }
        checkpoint = recipes.require(quantize, InvalidInput).apply(checkpoint.with_tensors(floats))
    counts = collections.Counter(tensor.type.name for tensor in checkpoint.tensors.values())
    return dict(counts.most_common())


def _own_options(source: str, base: str, load_options: Mapping[str, Any]) -> dict[str, Any]:
    """A revision is one of the base's repository, and means nothing elsewhere."""
    is_elsewhere = source.partition(":")[0] != base.partition(":")[0]
    return {"revision": None} if is_elsewhere and "revision" in load_options else {}


def _path(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(
            f"Models are compared one at a time, so give a path or a hub id, not {source!r:.80}."
        )
    return str(os.fspath(source))


def _cache_options(name: str) -> dict[str, str]:
    keys, colon, values = name.partition(":")
    values = values if colon else keys
    if not {keys, values} <= set(CACHE_TYPES):
        raise InvalidInput(
            f"The cache type {name!r} is not TYPE or KEYS:VALUES, of {', '.join(CACHE_TYPES)}."
        )
    return {"cache_type_k": keys, "cache_type_v": values}


@attrs.frozen
class OutputVocabulary:
    """A model's tokenizer, and the width of its logits."""

    tokenizer: Tokenizer
    width: int

    def matches(self, other: "OutputVocabulary") -> bool:
        # A GGUF file lists the padding rows as tokens, and a folder does not.
        shared = range(min(len(self.tokenizer), len(other.tokenizer)))
        ours, theirs = self.tokenizer.token_bytes, other.tokenizer.token_bytes
        return self.width == other.width and all(ours(token) == theirs(token) for token in shared)


def shared_vocabulary(variants: list[Variant], context: int) -> OutputVocabulary:
    """The base's vocabulary, which each candidate must have too."""
    base = variants[0]
    registry = discover(base.load_options.get("plugins", ()))
    vocabulary = _vocabulary(base, registry, context)
    for each in variants:
        if each.source != base.source and not vocabulary.matches(
            _vocabulary(each, registry, context)
        ):
            raise InvalidInput(
                f"{each.source} has another vocabulary than {base.source}, so their predictions "
                "cannot be compared token by token."
            )
    return vocabulary


def _vocabulary(variant: Variant, registry: Registry, context: int) -> OutputVocabulary:
    checkpoint = open_weights(variant.source, variant.load_options)
    _, outputs = sources.build_graph(checkpoint, registry, context=context)
    if outputs.logits is None or outputs.decoder_start_token is not None:
        raise no_perplexity(variant.source)
    if checkpoint.vocabulary is None:
        raise InvalidInput(f"{variant.source} holds no tokenizer.")
    return OutputVocabulary(
        sources.open_tokenizer(checkpoint.vocabulary, registry), outputs.logits.width
    )
