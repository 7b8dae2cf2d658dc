"""What sampling and beam search share: the prefill, its log-probabilities, and the results."""

import abc
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from inferloom._engine.task import Change, Output, Task, Work
from inferloom._jobs.answer import Answer
from inferloom._jobs.logprobs import log_softmax, token_logprob
from inferloom.arrays import Floats
from inferloom.backend import Readout, Result
from inferloom.results import Chunk, Completion, TokenLogprob, Usage
from inferloom.sampling import Logits

Row = Floats | Logits | int
"""A position's logits, the best of them, or their argmax where the backend chose the token."""


class GenerationTask(Task[Completion]):
    """Takes the prompt's rows itself, and hands those that predict new tokens to its subclass."""

    def __init__(self, work: Work, options: Mapping[str, Any]):
        super().__init__(work)
        self.on_chunk: Callable[[Chunk], None] | None = None
        self.answer_count: int = options["n"] or 1
        self._options = options
        self._top_count: int = options["logprobs"] or 0
        self._prompt_logprobs: list[TokenLogprob] | None = None
        if options["prompt_logprobs"]:
            self._prompt_logprobs = []
        self._completions: dict[int, Completion] = {}
        self._usage = Usage(prompt_tokens=len(work.encoder_input or work.tokens))
        self._created_at = time.perf_counter()
        self._first_token_at: float | None = None

    @abc.abstractmethod
    def choose_tokens(self, output: Output, position: int, rows: list[Row]) -> Iterable[Change]:
        """Choose the tokens that follow `position` and the positions after it, one for each row."""

    def consume(self, output: Output) -> Iterable[Change]:
        position, prompt = output.position, self.work.tokens
        rows = self._rows(output.rows)
        if self._prompt_logprobs is not None and position < len(prompt) - 1:
            scored = prompt[position + 1 : position + 1 + len(rows)]
            self._prompt_logprobs += (
                token_logprob(log_softmax(row), token, self._top_count)
                for row, token in zip(rows, scored, strict=False)
            )
            position, rows = position + len(scored), rows[len(scored) :]
            if not rows:
                return ()
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
            self._usage = attrs.evolve(
                self._usage,
                cached_tokens=output.cached_tokens,
                prompt_seconds=self._first_token_at - self._created_at,
            )
        return self.choose_tokens(output, position, rows)

    def outcome(self) -> Completion:
        first, *others = (self._completions[index] for index in sorted(self._completions))
        return attrs.evolve(first, alternatives=others)

    def _rows(self, result: Result) -> list[Any]:
        if result.argmax is None:
            assert result.values is not None
            return list(result.values)
        best = result.argmax.tolist()
        if self.work.readout is Readout.ARGMAX:
            return list(best)
        assert result.values is not None and result.columns is not None
        return [
            Logits._of_tokens(values, columns) if token >= 0 else token
            for token, values, columns in zip(best, result.values, result.columns, strict=True)
        ]

    def _complete_answer(
        self, index: int, answer: Answer, score: float | None = None
    ) -> Completion:
        now = time.perf_counter()
        usage = attrs.evolve(
            self._usage,
            generation_seconds=now - (self._first_token_at or now),
            decode_steps=answer.decode_steps,
            reasoning_tokens=answer.reasoning_tokens,
        )
        parser = answer.parser
        self._completions[index] = Completion(
            text=answer.text,
            reasoning=parser.reasoning if parser else "",
            content=parser.content if parser else answer.text,
            tool_calls=parser.calls if parser else [],
            tokens=answer.tokens,
            finish_reason=answer.finish_reason or "length",
            stop_string=answer.detokenizer.stop_string,
            logprobs=answer.logprobs,
            prompt_logprobs=self._prompt_logprobs,
            score=score,
            usage=usage,
            parser=answer.chain.parser(),
        )
        return self._completions[index]
