"""Jobs that run the decoder over given tokens: their logits, or their log-probabilities."""

import queue
from collections.abc import Callable, Iterable, Iterator

from inferloom._engine.task import Change, Finish, Output, Task, Work
from inferloom._engine.waiting import interruptibly
from inferloom._jobs.logprobs import broken_logits
from inferloom._jobs.setup import Prompt, Setup
from inferloom.arrays import Floats
from inferloom.backend import Readout
from inferloom.errors import InvalidInput
from inferloom.results import Score


class LogitSlices(Task[None]):
    """Delivers logits a step at a time, and never runs more than a slice ahead of its reader."""

    def __init__(
        self, setup: Setup, ids: Prompt, start: int, source: Prompt | None, adapter: str | None
    ):
        setup.require("score")
        if setup.info.is_encoder_decoder != (source is not None):
            raise InvalidInput(
                "An encoder-decoder needs source=, the encoder's input; no other model takes it."
            )
        tokens = setup.prompt_tokens(ids)
        encoder_input = [] if source is None else setup.prompt_tokens(source)
        setup.check_fits(len(encoder_input))
        setup.check_decoder_fits(len(tokens))
        if not isinstance(start, int) or not 0 <= start < len(tokens):
            raise InvalidInput(f"start={start!r} is not a position among {len(tokens)} tokens.")
        work = Work(
            tokens=tokens, encoder_input=encoder_input, wanted_from=start, reuse_prefix=True
        )
        super().__init__(setup.adapter(adapter).on(work))
        self.row_count = len(tokens) - start
        self._slices: queue.SimpleQueue[Floats | None] = queue.SimpleQueue()
        slices = self._slices
        self.future.add_done_callback(lambda _: slices.put(None))

    @property
    def paused(self) -> bool:
        return not self._slices.empty()

    def consume(self, output: Output) -> Iterable[Change]:
        rows = output.rows.values
        assert rows is not None
        self._slices.put(rows)
        is_last = output.position + len(rows) == len(self.work.tokens)
        return [Finish(output.branch)] if is_last else []

    def outcome(self) -> None:
        """The rows have all gone to `read`."""

    def read(self, wake: Callable[[], None]) -> Iterator[Floats]:
        while (rows := interruptibly(self._slices.get)) is not None:
            wake()
            yield rows
        self.future.result()


class Scoring(Task[Score]):
    def __init__(self, setup: Setup, context: Prompt, continuation: Prompt, adapter: str | None):
        if isinstance(continuation, str):
            setup.refuse_far_too_long(continuation)
        if setup.info.is_encoder_decoder:
            encoder_input = setup.prompt_tokens(context)
            before = [setup.start_token]
            if isinstance(continuation, str):
                continuation = setup.tokenizer.encode_target(continuation)
                if (first := setup.decoder_rules.first_token) is not None:
                    before += setup.ids([first])
            self._scored = setup.ids(continuation)
        else:
            encoder_input = []
            before, self._scored = _decoder_pair(setup, context, continuation)
        if not self._scored:
            raise InvalidInput("The continuation is empty, so there is nothing to score.")
        tokens = before + self._scored
        advice = "Shorten the context or continuation."
        setup.check_fits(len(encoder_input), advice)
        setup.check_decoder_fits(len(tokens) - 1, advice)
        self._logprobs: list[float] = []
        self._best: list[int] = []
        work = Work(
            tokens=tokens[:-1],
            targets=tokens[1:],
            encoder_input=encoder_input,
            wanted_from=len(before) - 1,
            readout=Readout.LOGPROBS,
            reuse_prefix=not encoder_input,
        )
        super().__init__(setup.adapter(adapter).on(work))

    def consume(self, output: Output) -> Iterable[Change]:
        rows = output.rows
        assert rows.logprobs is not None and rows.argmax is not None
        if rows.argmax.min() < 0:
            raise broken_logits()
        self._logprobs += rows.logprobs.tolist()
        self._best += rows.argmax.tolist()
        return [Finish(output.branch)] if len(self._best) == len(self._scored) else []

    def outcome(self) -> Score:
        is_greedy = self._best == self._scored
        return Score(tokens=self._scored, token_logprobs=self._logprobs, is_greedy=is_greedy)


def _decoder_pair(
    setup: Setup, context: Prompt, continuation: Prompt
) -> tuple[list[int], list[int]]:
    tokenizer = setup.tokenizer
    if isinstance(context, str):
        setup.refuse_far_too_long(context)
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
