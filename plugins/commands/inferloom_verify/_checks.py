"""Checks a model against transformers op by op, then its tokenizer, batching and backends."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs
import numpy as np

from inferloom import Checkpoint, Model, hookimpl, load
from inferloom.arrays import Floats
from inferloom.backend import Backend, Node
from inferloom.errors import InferloomError, InvalidInput
from inferloom.registry import Registry, discover
from inferloom.sources import Source, build_graph, open_checkpoint
from inferloom.testing import Finding, check_model
from inferloom_verify import _divergence

# Primes, so that the axis of tokens cannot be taken for a count of heads or a width.
_TOKENS, _SOURCE_TOKENS = 23, 19
_PRIMES = (13, 17, 19, 23, 29, 31)
_OUTPUT_ERROR = 1e-3
_BATCHING_ERROR = 2e-3
_TEXTS = (
    "The quick brown fox didn't jump over 1,234 lazy dogs, so the farmer went home early "
    "and wrote a long letter about the weather to his sister in the city.",
    " leading space, and two  spaces",
    "Ünïcödé, 鰻, русский and 🚀",
    "def f(x):\n\treturn x ** 2  # square\n\n3.14159",
    "UPPER lower MiXeD!!! (brackets) [and] {braces}...",
)


def run(
    source: Source,
    *,
    reference: Source | None = None,
    threads: int | None = None,
    plugins: Iterable[object] = (),
) -> Iterator[Finding]:
    """Yield the result of each check as it ends. `reference` is needed for a GGUF file."""
    registry = discover(plugins)
    checkpoint = open_checkpoint(source, registry)
    original = checkpoint if reference is None else open_checkpoint(reference, registry)
    if original.folder is None:
        raise InvalidInput(
            f"transformers needs the folder or hub id that {original.source} was made from. "
            "Give it with reference=."
        )
    if any(tensor.type.block_size > 1 for tensor in checkpoint.tensors.values()):
        raise InvalidInput(
            f"{checkpoint.source} is quantized, so every product differs from the reference's. "
            "Verify its F16 form, and measure what quantizing costs with `inferloom compare`."
        )
    yield from _against_transformers(checkpoint, original.folder, registry)
    yield _attempt("batching", functools.partial(_batching, checkpoint, registry, threads))
    for backend in registry.backends.values():
        name = f"backend {backend.name}"
        if reason := backend.unavailable():
            yield Finding(check=name, passed=None, detail=reason)
        elif backend.name != "numpy":
            check = functools.partial(_backend, backend, checkpoint, registry, threads)
            yield _attempt(name, check)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _attempt(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(check=name, passed=True, detail=check())
    except (AssertionError, InferloomError) as failure:
        return Finding(check=name, passed=False, detail=str(failure).strip())


@attrs.frozen
class _OneBackend:
    backend: Backend

    @hookimpl
    def inferloom_backends(self) -> list[Backend]:
        return [self.backend]


def _against_transformers(
    checkpoint: Checkpoint, folder: Path, registry: Registry
) -> Iterator[Finding]:
    from inferloom_verify import _reference

    results: list[tuple[Node, Floats]] = []
    plugins = [
        *registry.extras,
        _OneBackend(_divergence.tapped(registry.backends["numpy"], results)),
    ]
    start_token = build_graph(checkpoint, registry)[1].decoder_start_token
    with load(
        checkpoint, backend="tapped", cache_type_k="f32", cache_type_v="f32", plugins=plugins
    ) as model:
        ids = _sample_ids(model, _TOKENS)
        inputs = {"input_ids": ids}
        if model.info.is_encoder_decoder:
            source, ids = ids[:_SOURCE_TOKENS], [start_token or 0, *ids[:0:-1]]
            inputs = {"input_ids": source, "decoder_input_ids": ids}
            ours = model.logits(ids, source=source)
        elif "generate" in model.info.jobs:
            ours = model.logits(ids)
        elif "rerank" in model.info.jobs:
            ours, inputs = _rerank(model)
        else:
            ours = model.token_states(ids)
        theirs, observations = _reference.run(folder, model.info, inputs, checkpoint)
        if "rerank" in model.info.jobs:
            # transformers ends at the logit, and a reranker may go on to its sigmoid.
            sigmoid = (np.tanh(theirs / 2) / 2 + 0.5).astype(np.float32)
            observations.append(_divergence.Observation("the sigmoid of its logit", sigmoid))
            theirs = min(theirs, sigmoid, key=lambda score: float(np.abs(score - ours).max()))
        yield _attempt("ops", lambda: _ops(results, observations, ours, theirs))
        if checkpoint.vocabulary is None:
            yield Finding(check="tokenizer", passed=None, detail="The model has none.")
        else:
            yield _attempt("tokenizer", lambda: _tokenizer(model, _reference.encoders(folder)))


def _sample_ids(model: Model, count: int) -> list[int]:
    if len(model.tokenizer):
        return model.tokenizer.encode(_TEXTS[0])[:count]
    ids: list[int] = (
        np.random.default_rng(0).integers(3, model.info.vocabulary_size, count).tolist()
    )
    return ids


def _rerank(model: Model) -> tuple[Floats, dict[str, list[int]]]:
    tokenizer = model.tokenizer
    query, words = "a fox", _TEXTS[0].split()

    def pair(document: str) -> tuple[list[int], int]:
        first, second = (tokenizer.encode(text, add_special=False) for text in (query, document))
        return tokenizer.encode_pair(first, second)

    documents = [" ".join(words[:count]) for count in range(1, len(words))]
    document = next((text for text in documents if len(pair(text)[0]) in _PRIMES), documents[0])
    ids, second_segment = pair(document)
    segments = [int(place >= second_segment) for place in range(len(ids))]
    score = model.rerank(query, [document])[0].score
    return np.array([[score]], np.float32), {"input_ids": ids, "token_type_ids": segments}


def _ops(
    results: list[tuple[Node, Floats]],
    observations: list[_divergence.Observation],
    ours: Floats,
    theirs: Floats,
) -> str:
    if divergence := _divergence.first_divergence(results, observations):
        raise AssertionError(f"The first op that differs is {divergence.description}.")
    error = _difference(ours, theirs) if ours.shape == theirs.shape else np.inf
    _require(
        error < _OUTPUT_ERROR,
        f"Every op's result is among the reference's, yet the outputs differ by {error:.1e}. A "
        f"step may be missing after {_divergence.describe(results[-1][0])}, "
        "or its rows be reordered.",
    )
    return f"{len(results)} ops agree with transformers; the outputs differ by {error:.1e}."


def _difference(actual: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _tokenizer(model: Model, encoders: list[Callable[[str], list[int]]]) -> str:
    for text in _TEXTS:
        ours, theirs = model.tokenizer.encode(text), [encode(text) for encode in encoders]
        _require(ours in theirs, f"{text!r} gives {ours}, but {theirs[0]} in transformers.")
    return f"{len(_TEXTS)} texts give transformers' ids."


def _batching(checkpoint: Checkpoint, registry: Registry, threads: int | None) -> str:
    # A step of 16 tokens makes prompts run in pieces, beside one another.
    with load(checkpoint, step_tokens=16, threads=threads, plugins=registry.extras) as model:
        ids = _sample_ids(model, _TOKENS)
        inputs = [ids[:3], ids[:7], ids[3:]]

        def run(group: list[list[int]]) -> Floats:
            if "score" in model.info.jobs:
                scores = model.score_each((each, ids[5:8]) for each in group)
                return np.array([score.token_logprobs for score in scores], np.float32)
            if "embed" in model.info.jobs:
                return model.embed(group)
            documents = [model.tokenizer.decode(each) for each in group]
            ranked = sorted(model.rerank("a fox", documents), key=lambda entry: entry.index)
            return np.array([entry.score for entry in ranked], np.float32)

        error = _difference(run(inputs), np.concatenate([run([each]) for each in inputs]))
        message = f"On {model.info.backend}, a batch differs from single runs by {error:.1e}."
    _require(error < _BATCHING_ERROR, message)
    return message


def _backend(
    backend: Backend, checkpoint: Checkpoint, registry: Registry, threads: int | None
) -> str:
    check_model(backend, checkpoint, threads=threads or 1, plugins=registry.extras)
    return "It agrees with numpy, batched and cached."
