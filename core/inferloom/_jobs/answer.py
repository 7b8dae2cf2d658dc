"""An answer in the making, and the part of a task that sampling and beam search share."""

import abc
import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from inferloom._engine.task import Sequence, Sequences, Task
from inferloom._jobs.chain import Chain, log_softmax, token_logprob
from inferloom._jobs.text import TextBuilder
from inferloom.arrays import Floats
from inferloom.backend import Result
from inferloom.results import Chunk, Completion, FinishReason, TokenLogprob, Usage


@attrs.define(kw_only=True, eq=False)
class Answer:
    chain: Chain
    builder: TextBuilder
    end_tokens: frozenset[int]
    max_tokens: int
    logprobs: list[TokenLogprob] | None
    tokens: list[int] = attrs.field(factory=list)
    finish_reason: FinishReason | None = None

    def add(self, token: int, logprob: TokenLogprob | None) -> str:
        """Take a token and return the text that it releases."""
        if token in self.end_tokens:
            self.finish_reason = "stop"
            return self.builder.flush()
        self.chain.accept(token)
        self.tokens.append(token)
        if self.logprobs is not None and logprob is not None:
            self.logprobs.append(logprob)
        text = self.builder.add(token)
        if self.builder.stop_string is not None:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish_reason = "length"
            text += self.builder.flush()
        return text

    def fork(self) -> "Answer":
        """An independent copy of an unfinished answer."""
        return Answer(
            chain=self.chain.fork(),
            builder=self.builder.fork(),
            end_tokens=self.end_tokens,
            max_tokens=self.max_tokens,
            tokens=list(self.tokens),
            logprobs=None if self.logprobs is None else list(self.logprobs),
        )


class Generation(Task[Completion]):
    """Runs the prompt, then hands each further row to `advance`."""

    def __init__(self, options: Mapping[str, Any], prompt: list[int], source: list[int]):
        super().__init__()
        self.on_chunk: Callable[[Chunk], None] | None = None
        self._options = options
        self._top_count: int = options["logprobs"] or 0
        self._prompt_length = len(prompt)
        self._prompt_logprobs: list[TokenLogprob] | None = None
        if options["prompt_logprobs"]:
            self._prompt_logprobs = []
        self._usage = Usage(prompt_tokens=len(source or prompt))
        self._created_at = time.perf_counter()
        self._first_token_at: float | None = None
        self.first = Sequence(
            task=self,
            tokens=list(prompt),
            source=source,
            wanted_from=0 if options["prompt_logprobs"] else len(prompt) - 1,
            # A decoder's pages depend on its encoder's input too.
            reuse_prefix=options["reuse_prefix"] and not source,
        )

    @abc.abstractmethod
    def advance(
        self, sequence: Sequence, position: int, row: Floats | int, pool: Sequences
    ) -> bool:
        """Take a position's logits, or their argmax. Return whether the next row still holds."""

    def consume(self, sequence: Sequence, position: int, rows: Result, pool: Sequences) -> None:
        items = rows.values if rows.argmax is None else rows.argmax.tolist()
        assert items is not None
        for place, row in enumerate(items, position):
            if self._prompt_logprobs is not None and place < self._prompt_length - 1:
                following = sequence.tokens[place + 1]
                entry = token_logprob(log_softmax(row), following, self._top_count)
                self._prompt_logprobs.append(entry)
                continue
            if self._first_token_at is None:
                self._first_token_at = time.perf_counter()
                self._usage = attrs.evolve(
                    self._usage,
                    cached_tokens=sequence.reused or 0,
                    prompt_seconds=self._first_token_at - self._created_at,
                )
            if not self.advance(sequence, place, row, pool):
                return

    def completion(self, answer: Answer, score: float | None = None) -> Completion:
        now = time.perf_counter()
        return Completion(
            text=answer.builder.text,
            tokens=answer.tokens,
            finish_reason=answer.finish_reason or "length",
            stop_string=answer.builder.stop_string,
            logprobs=answer.logprobs,
            prompt_logprobs=self._prompt_logprobs,
            score=score,
            usage=attrs.evolve(self._usage, generation_seconds=now - (self._first_token_at or now)),
            parser=answer.chain.parser(),
        )

    def complete_with(self, completions: list[Completion]) -> None:
        self.complete(attrs.evolve(completions[0], alternatives=completions[1:]))
