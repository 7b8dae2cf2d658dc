"""One model's perplexity on a text."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

import inferloom
import inferloom_files as files
from inferloom import Model, Option, sources
from inferloom.errors import ContextOverflow, InvalidInput, UnsupportedJob
from inferloom.results import ModelInfo
from inferloom_command_kit import Journal, LocalRunner, Runner
from inferloom_perplexity._estimate import ChunkLoss, Estimate, Tally
from inferloom_perplexity._identity import identity, journal_at, open_weights
from inferloom_perplexity._protocol import DEFAULT_CONTEXT, Chunk, Chunks, Method
from inferloom_perplexity._report import Conditions, Report
from inferloom_perplexity._text import Text, opened, tokenized

_BLOCK_CHUNKS = 4  # sent to a worker at once; few, so that a kill or an early stop loses little


def score_chunks(model: Model, chunks: Iterable[Chunk]) -> Iterator[ChunkLoss]:
    """Yield each chunk's loss, lazily and in order. This is what a cluster's workers run."""
    indices: collections.deque[int] = collections.deque()

    def pairs() -> Iterator[tuple[list[int], list[int]]]:
        for chunk in chunks:
            indices.append(chunk.index)
            yield chunk.ids[: chunk.first_scored], chunk.scored

    for score in model.score_each(pairs()):
        yield ChunkLoss.of(indices.popleft(), score.token_logprobs)


def perplexity(
    model: Model | sources.Source,
    text: Text,
    *,
    context: int = DEFAULT_CONTEXT,
    protocol: str | None = None,
    stride: int | None = None,
    chunks: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    precision: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    on_chunk: Callable[[Estimate], None] | None = None,
    **load_options: Any,
) -> Report:
    """Measure a loaded model, or a source that is loaded with `load_options`.

    `text` is the text itself, or the `Path` of a file.
    """
    shuffle = shuffle or precision is not None
    method = Method.checked(context, protocol, stride, chunks, shuffle, seed)
    run = Run(method, precision, on_chunk)
    with opened(text) as reader:
        if isinstance(model, Model):
            if checkpoint is not None or load_options:
                raise InvalidInput(
                    f"{next(iter(load_options), 'checkpoint')}= needs the model's source, such as "
                    "its path, in place of a loaded model."
                )
            return run.measure(LocalRunner(model), reader)
        place = None if checkpoint is None else JournalPlace(Path(checkpoint), model, load_options)
        with inferloom.load(model, **for_chunks(load_options, context)) as loaded:
            return run.measure(LocalRunner(loaded), reader, place)


def for_chunks(load_options: Mapping[str, Any], context: int) -> dict[str, Any]:
    # One chunk is enough to fill a step. Running chunks one at a time makes a resumed run round
    # the same way on every backend, and keeps the KV cache at one context.
    return {"parallel": 1, **load_options, "context": context}


def no_perplexity(source: str) -> UnsupportedJob:
    return UnsupportedJob(
        f"{source} has no perplexity on plain text: only a decoder-only model predicts each token "
        "from those before it. For an encoder-decoder such as T5, model.score rates an answer."
    )


def _check_model(info: ModelInfo, context: int) -> None:
    if "score" not in info.jobs or info.is_encoder_decoder:
        raise no_perplexity(info.source)
    if context > info.context:
        raise ContextOverflow(
            f"context={context:,} is more than the {info.context:,} that the model is loaded with."
        )


@attrs.frozen
class JournalPlace:
    """The path of `checkpoint=`, and how to open the model that its journal identifies."""

    path: Path
    source: sources.Source
    load_options: Mapping[str, Any]

    def open(self, info: ModelInfo, chunks: Chunks) -> contextlib.AbstractContextManager[Journal]:
        weights = open_weights(self.source, self.load_options).weights_hash()
        options = {**self.load_options, "backend": info.backend}
        return journal_at(self.path, identity(weights, options, chunks))


_PRECISION = Option(
    name="precision",
    help="Stop once the interval is within this share of the perplexity.",
    type=float,
    minimum=1e-6,
    maximum=1.0,
)


def _checked_precision(precision: float | None) -> float | None:
    return None if precision is None else float(_PRECISION.checked(precision))


@attrs.frozen
class Run:
    method: Method
    precision: float | None = attrs.field(converter=_checked_precision)
    on_chunk: Callable[[Estimate], None] | None

    def measure(
        self, runner: Runner, reader: files.TextReader, place: JournalPlace | None = None
    ) -> Report:
        info = runner.info
        _check_model(info, self.method.context)
        with contextlib.ExitStack() as stack:
            text = stack.enter_context(tokenized(reader, runner.tokenizer))
            chunks = Chunks(text, runner.tokenizer, self.method)
            journal = stack.enter_context(place.open(info, chunks)) if place else Journal()
            tally = self._tally(runner, chunks, journal)
        estimate = tally.estimate
        is_complete = estimate.chunks == chunks.total
        return Report(
            **Conditions.values(chunks, tally.losses),
            perplexity=estimate.perplexity,
            standard_error=estimate.standard_error,
            interval=estimate.interval,
            precision_reached=None if self.precision is None else tally.is_precise or is_complete,
            model=info.source,
            backend=info.backend,
            cache_type_k=info.cache_type_k,
            cache_type_v=info.cache_type_v,
            chunk_losses=tally.losses,
        )

    def _tally(self, runner: Runner, chunks: Chunks, journal: Journal) -> Tally:
        tally = new_tally(chunks, self.precision)
        for loss in saved_losses(journal, chunks):
            tally.add(loss)
            if tally.is_precise:
                return tally
        remaining = (chunks[index] for index in chunks.order[len(tally.losses) :])
        losses = runner.each(score_chunks, remaining, block_size=_BLOCK_CHUNKS)
        with contextlib.closing(losses):
            for loss in losses:
                journal.add({"loss": attrs.asdict(loss)})
                tally.add(loss)
                if self.on_chunk:
                    self.on_chunk(tally.estimate)
                if tally.is_precise:
                    break
        return tally


def new_tally(chunks: Chunks, precision: float | None = None) -> Tally:
    population = None if chunks.method.seed is None else chunks.total
    return Tally(len(chunks.order), population, precision)


def saved_losses(journal: Journal, chunks: Chunks, start: int = 0) -> list[ChunkLoss]:
    """The losses in a journal, which must be those of the first chunks in the run's order."""
    order = iter(chunks.order)

    def parse(record: Any) -> ChunkLoss:
        loss, index = ChunkLoss(**record["loss"]), next(order, None)
        if index is not None and (loss.index, loss.tokens) != (index, len(chunks[index].scored)):
            raise ValueError("the loss is another chunk's")
        return loss

    return journal.records(parse, start)[: len(chunks.order)]
