"""A base model against candidates on the same chunks, one model in memory at a time."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from inferloom import InferloomError
from inferloom.errors import InvalidInput
from inferloom_command_kit import Journal, open_to_append
from inferloom_perplexity._calibrated import as_loadable
from inferloom_perplexity._candidates import (
    Variant,
    calibrated_variants,
    list_variants,
    shared_vocabulary,
    tensor_types,
)
from inferloom_perplexity._comparison import Comparison, Row, make_row
from inferloom_perplexity._estimate import ChunkLoss, Estimate
from inferloom_perplexity._identity import identity, journal_at, open_weights
from inferloom_perplexity._perplexity import for_chunks, new_tally, saved_losses
from inferloom_perplexity._protocol import DEFAULT_CONTEXT, Chunk, Chunks, Method
from inferloom_perplexity._report import Conditions
from inferloom_perplexity._saved_logits import Divergence, SavedLogits
from inferloom_perplexity._text import Text, opened, tokenized
from inferloom_perplexity._worker import Cost, Worker

_BASE_JOURNAL = "base.jsonl"
_BASE_LOGITS = "base.logits"


def compare(
    base: str | os.PathLike[str],
    *candidates: str | os.PathLike[str],
    text: Text,
    quantize: Iterable[str] = (),
    calibrate: bool | str | os.PathLike[str] = False,
    imatrix: str | os.PathLike[str] | None = None,
    cache_types: Iterable[str] = (),
    context: int = DEFAULT_CONTEXT,
    protocol: str | None = None,
    stride: int | None = None,
    chunks: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    on_chunk: Callable[[str, Estimate], None] | None = None,
    **load_options: Any,
) -> Comparison:
    """Compare other files, and the base under each `quantize` and cache type, with the base."""
    method = Method.checked(context, protocol, stride, chunks, shuffle, seed)
    variants = list_variants(
        (base, *candidates), _listed(quantize), _listed(cache_types), load_options
    )
    variants += calibrated_variants(variants, calibrate, imatrix)
    with opened(text) as reader:
        vocabulary = shared_vocabulary(variants, context)
        with tokenized(reader, vocabulary.tokenizer) as ids, contextlib.ExitStack() as stack:
            cut = Chunks(ids, vocabulary.tokenizer, method)
            store = _Store(None if checkpoint is None else Path(checkpoint), cut, variants[0])
            journal = stack.enter_context(store.base_journal())
            logits = stack.enter_context(store.logits(vocabulary.width))
            session = _Session(cut, store, logits, on_chunk or (lambda name, estimate: None))
            rows = [session.run_base(variants[0], journal)]
            rows += map(session.run_candidate, variants[1:])
    return Comparison(**Conditions.values(cut, rows[0].chunk_losses), rows=rows)


def _listed(names: Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


class _Store:
    """The folder of `checkpoint=`. Without one, the logits go to a temporary file.

    A journal's first record is the model's cost; one for each chunk follows.
    """

    def __init__(self, folder: Path | None, chunks: Chunks, base: Variant):
        self.folder, self._chunks, self._base = folder, chunks, base
        self._hashes: dict[str, str] = {}

    def base_journal(self) -> contextlib.AbstractContextManager[Journal]:
        if self.folder is None:
            return contextlib.nullcontext(Journal())
        try:
            self.folder.mkdir(exist_ok=True)
        except FileExistsError:
            raise InvalidInput(
                f"{self.folder} is a file, but the checkpoint of a comparison is a folder."
            ) from None
        except OSError as cause:
            raise InferloomError(f"Cannot make {self.folder}: {cause.strerror}.") from None
        return journal_at(self.folder / _BASE_JOURNAL, self._identity(self._base))

    def journal(self, candidate: Variant) -> contextlib.AbstractContextManager[Journal]:
        """Named after the candidate and its base, so that candidates may come and go."""
        if self.folder is None:
            return contextlib.nullcontext(Journal())
        pair = [self._identity(self._base), self._identity(candidate)]
        described = json.dumps(pair, sort_keys=True)
        name = f"candidate-{hashlib.sha256(described.encode()).hexdigest()[:16]}.jsonl"
        return journal_at(self.folder / name, pair[1])

    @contextlib.contextmanager
    def logits(self, width: int) -> Iterator[SavedLogits]:
        if self.folder is None:
            with tempfile.TemporaryFile(buffering=0) as nameless:
                yield SavedLogits(nameless, Path(tempfile.gettempdir()), width)
        else:
            with open_to_append(self.folder / _BASE_LOGITS) as file:
                yield SavedLogits(file, self.folder, width)

    def weights_hash(self, variant: Variant) -> str:
        """Hashing reads every weight, so it is done once for each source."""
        source = variant.source
        if source not in self._hashes:
            self._hashes[source] = open_weights(source, variant.load_options).weights_hash()
        return self._hashes[source]

    def _identity(self, variant: Variant) -> dict[str, Any]:
        return identity(self.weights_hash(variant), variant.load_options, self._chunks)


@attrs.define
class _Session:
    _chunks: Chunks
    _store: _Store
    _logits: SavedLogits
    _on_chunk: Callable[[str, Estimate], None]
    _base_losses: list[ChunkLoss] = attrs.field(factory=list)
    _crcs: list[int] = attrs.field(factory=list)

    def run_base(self, base: Variant, journal: Journal) -> Row:
        order = self._chunks.order
        losses = saved_losses(journal, self._chunks, start=1)
        self._crcs = journal.records(lambda record: int(record["crc"]), start=1)
        kept_rows = sum(loss.tokens for loss in losses)
        self._logits.check(kept_rows)
        if remaining := order[len(losses) :]:
            self._logits.prepare(kept_rows, sum(len(self._chunks[i].scored) for i in remaining))

        def save(worker: Worker, chunk: Chunk) -> tuple[ChunkLoss, dict[str, Any]]:
            loss, crc = self._logits.save(chunk, worker.logit_slices(chunk))
            if self._store.folder is not None:
                self._logits.sync()  # the logits must be on disk before the journal lists them
            self._crcs.append(crc)
            return loss, {"crc": crc}

        cost, self._base_losses = self._finish(base, journal, losses, save)
        return make_row(base, cost, self._base_losses, self._base_losses, None, tensor_types(base))

    def run_candidate(self, candidate: Variant) -> Row:
        first_rows = np.cumsum([0, *(loss.tokens for loss in self._base_losses)]).tolist()
        with (
            as_loadable(candidate, self._store.folder, self._store.weights_hash) as loadable,
            self._store.journal(loadable) as journal,
        ):
            losses = saved_losses(journal, self._chunks, start=1)
            found = journal.records(_divergence, start=1)[: len(losses)]

            def measure(worker: Worker, chunk: Chunk) -> tuple[ChunkLoss, dict[str, Any]]:
                place, slices = len(found), worker.logit_slices(chunk)
                new = self._logits.compare(chunk, slices, first_rows[place], self._crcs[place])
                found.append(new)
                kl = new.kl.astype(str).astype(float).tolist()  # the shortest exact digits
                return new.loss, {"kl": kl, "same_top": new.same_top}

            cost, losses = self._finish(loadable, journal, losses, measure)
            return make_row(
                candidate, cost, losses, self._base_losses, found, tensor_types(loadable)
            )

    def _finish(
        self,
        variant: Variant,
        journal: Journal,
        losses: list[ChunkLoss],
        run: Callable[[Worker, Chunk], tuple[ChunkLoss, dict[str, Any]]],
    ) -> tuple[Cost, list[ChunkLoss]]:
        """Run the chunks that come after `losses`. A model that has none left is not loaded."""
        chunks = self._chunks
        costs = journal.records(_cost, stop=1)
        if len(losses) == len(chunks.order):
            return costs[0], losses
        tally = new_tally(chunks)
        for loss in losses:
            tally.add(loss)
        options = for_chunks(variant.load_options, chunks.method.context) | {"progress": None}
        with Worker(variant.source, options) as worker:
            if not costs:
                costs.append(worker.cost(chunks[0]))
                journal.add({"cost": attrs.asdict(costs[0])})
            for index in chunks.order[len(losses) :]:
                loss, details = run(worker, chunks[index])
                journal.add({"loss": attrs.asdict(loss), **details})
                tally.add(loss)
                self._on_chunk(variant.name, tally.estimate)
        return costs[0], tally.losses


def _cost(record: Any) -> Cost:
    return Cost(**record["cost"])


def _divergence(record: Any) -> Divergence:
    loss = ChunkLoss(**record["loss"])
    kl = np.array(record["kl"], np.float32).reshape(loss.tokens)
    return Divergence(loss=loss, kl=kl, same_top=int(record["same_top"]))
