"""Jobs that run the decoder over given tokens: their logits, or their log-probabilities."""

import queue
from collections.abc import Callable, Iterator

from inferloom._engine.task import Sequence, Sequences, Task
from inferloom._engine.waiting import interruptibly
from inferloom._jobs.chain import broken_logits
from inferloom._jobs.setup import Prompt, Setup
from inferloom.arrays import Floats
from inferloom.backend import Readout, Result
from inferloom.errors import InvalidInput
from inferloom.results import Score


class LogitSlices(Task[None]):
    """Delivers logits a step at a time, and never runs more than a slice ahead of its reader."""

    def __init__(self, setup: Setup, ids: Prompt, start: int, source: Prompt | None):
        super().__init__()
        setup.require("score")
        if setup.info.is_encoder_decoder != (source is not None):
            raise InvalidInput(
                "An encoder-decoder needs source=, the encoder's input; no other model takes it."
            )
        tokens = setup.prompt_tokens(ids)
        source_tokens = [] if source is None else setup.prompt_tokens(source)
        setup.check_fits(max(len(tokens), len(source_tokens)))
        if not isinstance(start, int) or not 0 <= start < len(tokens):
            raise InvalidInput(f"start={start!r} is not a position among {len(tokens)} tokens.")
        self.row_count = len(tokens) - start
        self._slices: queue.SimpleQueue[Floats | None] = queue.SimpleQueue()
        slices = self._slices
        self.future.add_done_callback(lambda _: slices.put(None))
        self.first = Sequence(
            task=self,
            tokens=tokens,
            source=source_tokens,
            wanted_from=start,
            reuse_prefix=source is None,
        )

    @property
    def paused(self) -> bool:
        return not self._slices.empty()

    def consume(self, sequence: Sequence, position: int, rows: Result, pool: Sequences) -> None:
        self._slices.put(rows.values)
        if not sequence.pending:
            pool.finish(sequence)
            self.complete(None)

    def read(self, wake: Callable[[], None]) -> Iterator[Floats]:
        while (rows := interruptibly(self._slices.get)) is not None:
            wake()
            yield rows
        self.future.result()


class Scoring(Task[Score]):
    def __init__(self, setup: Setup, context: Prompt, continuation: Prompt):
        super().__init__()
        if setup.info.is_encoder_decoder:
            source = setup.prompt_tokens(context)
            if isinstance(continuation, str):
                continuation = setup.tokenizer.encode(continuation, add_special=False)
            before, self._scored = [setup.start_token], setup.ids(continuation)
        else:
            source = []
            before, self._scored = _decoder_pair(setup, context, continuation)
        if not self._scored:
            raise InvalidInput("The continuation is empty, so there is nothing to score.")
        tokens = before + self._scored
        setup.check_fits(max(len(tokens) - 1, len(source)), "Shorten the context or continuation.")
        self._logprobs: list[float] = []
        self._best: list[int] = []
        self.first = Sequence(
            task=self,
            tokens=tokens[:-1],
            targets=tokens[1:],
            source=source,
            wanted_from=len(before) - 1,
            readout=Readout.LOGPROBS,
            reuse_prefix=not source,
        )

    def consume(self, sequence: Sequence, position: int, rows: Result, pool: Sequences) -> None:
        assert rows.logprobs is not None and rows.argmax is not None
        if rows.argmax.min() < 0:
            raise broken_logits()
        self._logprobs += rows.logprobs.tolist()
        self._best += rows.argmax.tolist()
        if not sequence.pending:
            pool.finish(sequence)
            is_greedy = self._best == self._scored
            self.complete(
                Score(tokens=self._scored, token_logprobs=self._logprobs, is_greedy=is_greedy)
            )


def _decoder_pair(
    setup: Setup, context: Prompt, continuation: Prompt
) -> tuple[list[int], list[int]]:
    tokenizer = setup.tokenizer
    if isinstance(context, str) and isinstance(continuation, str):
        # A word's token starts with its space, so "a " + "b" has to be cut as "a" + " b".
        trimmed = context.rstrip(" ")
        context, continuation = trimmed, context[len(trimmed) :] + continuation
    opens_text = isinstance(context, str) and not context
    if isinstance(context, str):
        context = [*tokenizer.prefix_tokens, *tokenizer.encode(context, add_special=False)]
        if not context:
            marks = (tokenizer.bos_token, tokenizer.eos_token)
            context = [token for token in marks if token is not None][:1]
    if isinstance(continuation, str):
        continuation = (
            tokenizer.encode(continuation, add_special=False)
            if opens_text
            else tokenizer.encode_continuation(continuation)
        )
    return setup.prompt_tokens(context), setup.ids(continuation)
