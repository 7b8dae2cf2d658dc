"""Checks a model against transformers, then its tokenizer, its batching and each backend."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from inferloom import Checkpoint, load, load_tokenizer
from inferloom.arrays import Floats
from inferloom.backend import Backend
from inferloom.errors import InferloomError, InvalidInput
from inferloom.registry import Registry, discover
from inferloom.sources import Source, open_checkpoint, open_untranslated
from inferloom.testing import Finding, check_model
from inferloom_verify import _samples
from inferloom_verify._divergence import relative_error

_BATCHING_ERROR = 2e-3


def run(
    source: Source, *, reference: Source | None, threads: int | None, plugins: Iterable[object]
) -> Iterator[Finding]:
    """What `inferloom.testing.findings` forwards to."""
    registry = discover(plugins)
    checkpoint = open_checkpoint(source, registry)
    original = checkpoint if reference is None else open_checkpoint(reference, registry)
    if original.folder is None:
        raise InvalidInput(
            f"transformers needs the folder or hub id that {original.source} was made from. "
            "Give it with reference=."
        )
    quantized = _quantized_types(checkpoint)
    if quantized and quantized != _quantized_types(open_untranslated(original.folder, registry)):
        raise InvalidInput(
            f"{checkpoint.source} is quantized, so every product differs from the reference's. "
            "Verify its F16 form, and measure what quantizing costs with `inferloom compare`."
        )
    # Importing Torch takes seconds, so the refusals come first.
    from inferloom_verify import _agreement

    yield from _agreement.findings(checkpoint, original.folder, registry)
    if checkpoint.vocabulary is None:
        yield Finding(check="tokenizer", passed=None, detail="The model has none.")
    else:
        check = functools.partial(_tokenizer, checkpoint, original.folder, registry)
        yield _attempt("tokenizer", check)
    yield _attempt("batching", functools.partial(_batching, checkpoint, registry, threads))
    for backend in registry.backends.values():
        name = f"backend {backend.name}"
        if reason := backend.unavailable():
            yield Finding(check=name, passed=None, detail=reason)
        elif backend.name != "numpy":
            check = functools.partial(_backend, backend, checkpoint, registry, threads)
            yield _attempt(name, check)


def _quantized_types(checkpoint: Checkpoint) -> set[str]:
    return {each.type.name for each in checkpoint.tensors.values() if each.type.block_size > 1}


def _attempt(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(check=name, passed=True, detail=check())
    except (AssertionError, InferloomError) as failure:
        return Finding(check=name, passed=False, detail=str(failure).strip())


def _tokenizer(checkpoint: Checkpoint, folder: Path, registry: Registry) -> str:
    from inferloom_verify._reference import tokenizers

    tokenizer, references = load_tokenizer(checkpoint, plugins=registry.extras), tokenizers(folder)
    for text in _samples.TEXTS:
        ours, theirs = tokenizer.encode(text), [encode(text) for encode in references]
        if ours not in theirs:
            raise AssertionError(f"{text!r} gives {ours}, but {theirs[0]} in transformers.")
    return f"{len(_samples.TEXTS)} texts give transformers' ids."


def _batching(checkpoint: Checkpoint, registry: Registry, threads: int | None) -> str:
    # Steps of 16 tokens cut the prefills into chunks, which then share steps.
    with load(checkpoint, step_tokens=16, threads=threads, plugins=registry.extras) as model:
        ids = _samples.token_ids(model, _samples.SHORT_LENGTH)
        inputs = [ids[:3], ids[:7], ids[3:]]

        def run_batch(batch: list[list[int]]) -> Floats:
            if "score" in model.info.jobs:
                scores = model.score_each((each, ids[5:8]) for each in batch)
                return np.array([score.token_logprobs for score in scores], np.float32)
            if "embed" in model.info.jobs:
                return model.embed(batch)
            if "classify" in model.info.jobs:
                labels = [sorted((x.label, x.score) for x in own) for own in model.classify(batch)]
                return np.array([[score for _, score in own] for own in labels], np.float32)
            documents = [model.tokenizer.decode(each) for each in batch]
            if "tag" in model.info.jobs:
                totals = [1 + sum(each.score for each in own) for own in model.tag(documents)]
                return np.array(totals, np.float32)
            ranked = sorted(model.rerank(_samples.QUERY, documents), key=lambda entry: entry.index)
            return np.array([entry.score for entry in ranked], np.float32)

        together = run_batch(inputs)
        error = relative_error(together, np.concatenate([run_batch([each]) for each in inputs]))
        message = f"On {model.info.backend}, a batch differs from single runs by {error:.1e}."
    if not error < _BATCHING_ERROR:
        raise AssertionError(message)
    return message


def _backend(
    backend: Backend, checkpoint: Checkpoint, registry: Registry, threads: int | None
) -> str:
    check_model(backend, checkpoint, threads=threads or 1, plugins=registry.extras)
    return "It agrees with numpy, batched and cached."
