"""A model's own multi-token prediction head as drafter, on the model's program and pages."""

import collections.abc
import time
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from inferloom._drafts.pacing import Costs, Pace
from inferloom._engine.batching import make_batch
from inferloom._engine.drafting import InnerDrafter
from inferloom._engine.groups import copy_pages
from inferloom._engine.sequence import Sequence
from inferloom._engine.step import Piece, Step
from inferloom._engine.task import MAX_DECODE_TOKENS
from inferloom._graph.planning import DECODER, PREDICTION
from inferloom._graph.prediction_head import StateRelay
from inferloom.arrays import Floats
from inferloom.backend import Readout
from inferloom.drafts import Text

NAME = "mtp"

# Two steps' worth: a wrong guess rewinds a recurrent model by a step, which may be a rerun itself.
_KEPT_STATES = 2 * MAX_DECODE_TOKENS + 2


class _Recent(NamedTuple):
    """The model's states at a sequence's last positions."""

    start: int
    states: Floats


class _Run(NamedTuple):
    """A sequence's rows in the head's next step."""

    piece: Piece
    earlier_states: Floats
    pace: Pace
    limit: int


class HeadDrafter(InnerDrafter):
    def __init__(self, relay: StateRelay):
        relay.shift = self._shift
        self._relay = relay
        self._pieces: list[Piece] = []
        self._recent = weakref.WeakKeyDictionary[Sequence, _Recent]()
        self._paces: dict[Text, Pace] = {}
        self._last_pace: Pace | None = None
        self._costs = Costs()

    def note_step(self, step: Step) -> None:
        self._pieces = step.pieces

    def guess(self, limits: Mapping[Text, int]) -> Mapping[Text, collections.abc.Sequence[int]]:
        with self._costs.timing_round():
            for text in limits:
                if text not in self._paces:
                    self._paces[text] = self._last_pace = Pace(self._costs, self._last_pace)
            wanted = {text for text in limits if self._paces[text].start_round(text.tokens)}
            started = (
                self._first_run(sequence, self._paces[sequence.text], limits[sequence.text])
                for sequence in self.roster.admitted
                if sequence.text is not None and sequence.text in wanted
            )
            runs = [run for run in started if run is not None]
            if runs:
                copy_pages(self.program, self.roster.memory.take_copies())
            while runs:
                began = time.perf_counter()
                runs = self._step(runs)
                self._costs.note_guess(time.perf_counter() - began)
        return {text: self._paces[text].guesses for text in wanted}

    def forget(self, text: Text) -> None:
        self._paces.pop(text, None)

    def _shift(self, states: Floats) -> Floats:
        """Where a sequence starts from cached pages or a fork, zeros stand in for one state."""
        pieces, self._pieces = self._pieces, []
        earlier, row = np.roll(states, 1, axis=0), 0
        for sequence, start, tokens, _ in pieces:
            before = self._states_at(sequence, start - 1, start)
            earlier[row] = 0 if before is None else before[0]
            kept = np.concatenate([earlier[row : row + 1], states[row : row + len(tokens)]])
            kept = kept[-_KEPT_STATES:].copy()
            self._recent[sequence] = _Recent(start + len(tokens) - len(kept), kept)
            row += len(tokens)
        return earlier

    def _states_at(self, sequence: Sequence, start: int, stop: int) -> Floats | None:
        recent = self._recent.get(sequence)
        if recent is None or start < recent.start or stop > recent.start + len(recent.states):
            return None
        return recent.states[start - recent.start : stop - recent.start]

    def _first_run(self, sequence: Sequence, pace: Pace, limit: int) -> _Run | None:
        """Start where the model's next step will, since later pages may have been freed."""
        start, stop = sequence.computed, len(sequence.tokens)
        earlier = self._states_at(sequence, start - 1, stop - 1)
        if earlier is None or not self.roster.memory.extend_kv_cache(sequence, stop + limit - 1):
            return None
        piece = Piece(sequence, start, sequence.tokens[start:], range(stop - 1, stop))
        return _Run(piece, earlier, pace, limit)

    def _step(self, runs: list[_Run]) -> list[_Run]:
        """Guess one token for each, and return those that go on, from the head's own states."""
        pieces, tables = [run.piece for run in runs], self.roster.memory.groups[DECODER].tables
        pages = {DECODER: [tables[piece.sequence] for piece in pieces]}
        batch = make_batch(Step(routine=PREDICTION, pieces=pieces, page_tables=pages))
        # The head has no adapters, and its logits are wanted whatever the requests read out.
        plain = np.zeros_like(batch.segments)
        batch = attrs.evolve(batch, readout=Readout.VALUES, top_k=0, segments=plain)
        self._relay.states = np.concatenate([run.earlier_states for run in runs])
        logits = self.program.run(PREDICTION, batch).values
        assert logits is not None
        later = []
        for run, row, states in zip(runs, logits, self._relay.states, strict=True):
            token, position = int(row.argmax()), run.piece.wanted.stop
            is_promising = np.isfinite(row[token]) and run.pace.add_guess(token, row)
            if is_promising and len(run.pace.guesses) < run.limit:
                piece = Piece(run.piece.sequence, position, [token], range(position, position + 1))
                later.append(_Run(piece, states[None], run.pace, run.limit))
        return later
