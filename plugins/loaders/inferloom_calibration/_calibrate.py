"""From a model and what is asked of it to its calibrated checkpoint."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import threadpoolctl

from inferloom import Checkpoint, Tokenizer, ops
from inferloom.arrays import Ints
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom.registry import Registry
from inferloom.sources import build_graph, open_tokenizer
from inferloom_calibration import _windows, _work_folder
from inferloom_calibration._by_importance import weighted
from inferloom_calibration._effects import divergence
from inferloom_calibration._importance_files import as_checkpoint, read_importance
from inferloom_calibration._late_weights import with_late_weights
from inferloom_calibration._moments import Importance
from inferloom_calibration._own_text import own_windows
from inferloom_calibration._rounding import Calibrator
from inferloom_calibration._running import Host, StagedModel
from inferloom_calibration._sizing import Sizing
from inferloom_calibration._work_folder import WorkFolder
from inferloom_files import read_text
from inferloom_quants import apply_for_calibration, widen_small_tensors

_OWN_TEXT = "the model's own text"
_HELD_OUT_WINDOWS = 2

_log = logging.getLogger("inferloom.calibration")


@attrs.frozen(kw_only=True)
class Calibration:
    """What is asked for. With neither `text` nor `importance`, the model writes a text."""

    quantize: str | None = None

    size: int | None = None
    """In place of `quantize`, the most bytes that the file may have."""

    header_bytes: int = 0
    """How many of those are not tensors."""

    text: Path | None = None
    importance: Path | None = None

    def __attrs_post_init__(self) -> None:
        if self.size is not None and self.quantize is not None:
            raise InvalidInput("size= chooses the types itself, so it takes no quantize=.")
        if self.importance is not None and (self.text is not None or self.quantize is None):
            raise InvalidInput(
                "imatrix= needs quantize=, and goes with neither calibrate= nor size=."
            )


@attrs.frozen(kw_only=True)
class Calibrated:
    checkpoint: Checkpoint
    importance: Checkpoint | None = None
    """llama.cpp's importance matrix, as measured on the text."""
    tokens: int = 0
    divergence: float | None = None
    """With `size`, how far it is from its source on tokens that were held out."""
    measure: str = ""
    """What `divergence` is."""


@contextlib.contextmanager
def calibrated(
    source: Checkpoint,
    asked: Calibration,
    registry: Registry,
    *,
    folder: Path,
    threads: int,
    progress: Progress,
) -> Iterator[Calibrated]:
    """The result is read from `folder`, which is removed once the block has ended well."""
    plain = source = widen_small_tensors(source)
    if asked.quantize is not None:
        recipe = registry.quantizations.require(asked.quantize.upper(), InvalidInput)
        plain = apply_for_calibration(recipe, source)
    if asked.importance is not None:
        found = read_importance(asked.importance, registry)
        view = weighted(source, plain, found, str(asked.importance))
        _note_unreached(found)
        yield Calibrated(checkpoint=view)
        return
    run = _Run(source, asked, Host(registry=registry, threads=threads), progress)
    with _work_folder.opened(folder, run.digest(plain)) as work:
        # Threads take whole matrices, so BLAS's own would only crowd them and vary its sums.
        with threadpoolctl.threadpool_limits(1, "blas"):
            result = run.finish(plain, work)
        yield result


class _Run:
    def __init__(self, source: Checkpoint, asked: Calibration, host: Host, progress: Progress):
        """Makes every check that needs no long work."""
        self._source, self._asked, self._host, self._progress = source, asked, host, progress
        graph, outputs = build_graph(source, host.registry)
        self._has_logits = outputs.logits is not None
        self._is_decoder = self._has_logits and outputs.decoder_start_token is None
        self._sizing = None
        if asked.size is not None:
            self._sizing = Sizing(source, asked.size, asked.header_bytes, host)
        positions = graph.table_rows(graph.positions) or outputs.context_length
        self._length = min(_windows.WINDOW_TOKENS, outputs.context_length, positions)
        products = (n.op for n in graph.nodes if isinstance(n.op, ops.Linear | ops.ExpertLinear))
        self._wanted = _windows.tokens_wanted(
            max((op.weight.columns for op in products), default=0)
        )
        self._wanted += _HELD_OUT_WINDOWS * self._length if self._sizing else 0
        self._given = self._given_windows(self._tokenizer())

    def digest(self, plain: Checkpoint) -> str:
        """Stored folders depend on this recipe."""
        types = sorted((name, tensor.type.name) for name, tensor in plain.tensors.items())
        asked = f"{self._source.weights_hash()} {self._asked.size} {types!a}\n"
        digest = hashlib.sha256(asked.encode())
        digest.update(b"" if self._given is None else self._given.tobytes())
        return digest.hexdigest()

    def finish(self, plain: Checkpoint, work: WorkFolder) -> Calibrated:
        windows = self._given if self._given is not None else work.kept("text", self._own_windows)
        held_out = windows[:0]
        if sizing := self._sizing:
            places = _windows.spread(len(windows), _HELD_OUT_WINDOWS)
            windows, held_out = np.delete(windows, places, axis=0), windows[places]
            # A rough rounding is enough to tell the matrices apart.
            some = windows[_windows.spread(len(windows), max(1, len(windows) // 4))]
            plain = sizing.choose(
                lambda: self._round(sizing.probe, some, work.part("probe"), "Probing")[0].tensors,
                windows,
                work,
                self._progress,
            )
        checkpoint, importance = self._round(plain, windows, work, "Calibrating")
        _note_unreached(importance)
        name = _OWN_TEXT if self._asked.text is None else self._asked.text.name
        return Calibrated(
            checkpoint=checkpoint,
            importance=as_checkpoint(importance, name, windows.shape),
            tokens=windows.size,
            divergence=self._divergence(checkpoint, list(held_out)) if sizing else None,
            measure="mean KL divergence" if self._has_logits else "relative squared error",
        )

    def _tokenizer(self) -> Tokenizer:
        if self._source.vocabulary is None:
            raise InvalidInput(f"{self._source.source} has no tokenizer, which calibration needs.")
        return open_tokenizer(self._source.vocabulary, self._host.registry)

    def _given_windows(self, tokenizer: Tokenizer) -> Ints | None:
        if (path := self._asked.text) is not None:
            text = read_text(path)
            return _windows.windows_of_text(text, str(path), tokenizer, self._length, self._wanted)
        if not self._is_decoder:
            raise InvalidInput(
                f"{self._source.source} cannot write a text to calibrate on. Give --calibrate a "
                "file of the kind of text that it will read."
            )
        return None

    def _own_windows(self) -> Ints:
        return own_windows(self._source, self._host, self._length, self._wanted, self._progress)

    def _round(
        self, plain: Checkpoint, windows: Ints, work: WorkFolder, task: str
    ) -> tuple[Checkpoint, dict[str, Importance]]:
        late, matrices = with_late_weights(self._source, plain.tensors)
        first_tokens = list(_windows.first_tokens(windows)) if self._is_decoder else []
        with ThreadPoolExecutor(self._host.threads) as pool:
            calibrator = Calibrator(StagedModel(late, self._host), work, pool)
            try:
                calibrator.run(list(windows), first_tokens, functools.partial(self._progress, task))
            finally:
                pool.shutdown(cancel_futures=True)
        rounded = {name: matrix.current for name, matrix in matrices.items()}
        return plain.with_tensors(rounded), calibrator.importance

    def _divergence(self, checkpoint: Checkpoint, windows: list[Ints]) -> float:
        exact, rounded = (
            StagedModel(with_late_weights(self._source, each.tensors)[0], self._host)
            for each in (self._source, checkpoint)
        )
        return divergence(exact, exact.results(windows), rounded.results(windows))


def _note_unreached(importance: Mapping[str, Importance]) -> None:
    unreached = {name: np.flatnonzero(each.counts == 0) for name, each in importance.items()}
    if count := sum(map(len, unreached.values())):
        name, experts = next(item for item in unreached.items() if len(item[1]))
        _log.warning(
            "The text never reached %d matrices of experts, such as expert %d of %s. They are "
            "rounded without calibration; a longer or more varied text may reach them.",
            count,
            experts[0],
            name,
        )
