"""An answer in the making: its tokens, its text and its parts, and its samplers."""

import copy
from typing import NamedTuple

import attrs
import numpy as np

from inferloom._jobs.detokenizer import Detokenizer
from inferloom._jobs.sampler_chain import SamplerChain
from inferloom._jobs.thinking import ThoughtBudget
from inferloom.arrays import Floats
from inferloom.replies._parser import ReplyParser
from inferloom.results import Chunk, Completion, FinishReason, TokenLogprob
from inferloom.sampling import Logits


class _Streamed(NamedTuple):
    """How much of each part has gone into chunks."""

    tokens: int = 0
    text: int = 0
    reasoning: int = 0
    content: int = 0
    calls: int = 0
    deltas: int = 0


@attrs.define(kw_only=True, eq=False)
class Answer:
    chain: SamplerChain
    detokenizer: Detokenizer
    end_tokens: frozenset[int]
    max_tokens: int
    logprobs: list[TokenLogprob] | None

    parser: ReplyParser | None = None
    """None for a plain prompt."""

    is_held: bool = False
    """Whether a constraint holds the content, which is then all of the text."""

    budget: ThoughtBudget | None = None
    tokens: list[int] = attrs.field(factory=list)
    reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None
    _text: str = ""
    _streamed: _Streamed = attrs.field(factory=_Streamed)

    @property
    def text(self) -> str:
        return self.parser.content if self.parser and self.is_held else self._text

    @property
    def decode_steps(self) -> int:
        """The first token comes with the prefill. An end token takes a step, but is not kept."""
        met_end_token = self.finish_reason == "stop" and self.detokenizer.stop_string is None
        return len(self.tokens) if met_end_token else max(0, len(self.tokens) - 1)

    def forced_tokens(self) -> list[int]:
        if self.budget and self.budget.forced:
            return list(self.budget.forced)
        return list(self.chain.forced_tokens())

    def filter(self, values: Floats) -> Logits:
        """For beams, which take no forced tokens."""
        if not (self.budget and self.budget.forced):
            return self.chain.filter(values)
        logits = Logits(values)
        logits.keep(np.array(self.budget.forced[:1]))
        return logits

    def add(self, token: int, logprob: TokenLogprob | None) -> None:
        if token in self.end_tokens:
            self.finish_reason = "stop"
            return self._take(self.detokenizer.flush())
        self.chain.accept(token)
        self.tokens.append(token)
        if self.logprobs is not None and logprob is not None:
            self.logprobs.append(logprob)
        released = self.detokenizer.add(token)
        if self.detokenizer.stop_string is not None:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish_reason = "length"
            released += self.detokenizer.flush()
        self._take(released)

    def _take(self, released: str) -> None:
        self._text += self.detokenizer.visible(released)
        if (parser := self.parser) is None:
            return
        was_thinking = parser.is_thinking
        parser.feed(self.detokenizer.spelled(released))
        if self.finish_reason is not None:
            parser.finish()
        if was_thinking and len(self.tokens) > self.reasoning_tokens:
            self.reasoning_tokens += 1
        if self.budget:
            self.budget.update(parser, self.reasoning_tokens, len(self.tokens))

    def next_chunk(self, index: int, completion: Completion | None) -> Chunk:
        """All that has come since the last chunk."""
        sent, parser, text = self._streamed, self.parser, self.text
        tokens = self.tokens[sent.tokens :]
        logprobs = None if self.logprobs is None else self.logprobs[sent.tokens :]
        new_text = text[sent.text :]
        if parser is None:
            self._streamed = _Streamed(len(self.tokens), len(text))
            return Chunk(
                text=new_text, tokens=tokens, logprobs=logprobs, index=index, completion=completion
            )
        parts = (self.tokens, text, parser.reasoning, parser.content, parser.calls, parser.deltas)
        self._streamed = _Streamed(*map(len, parts))
        return Chunk(
            text=new_text,
            tokens=tokens,
            logprobs=logprobs,
            reasoning=parser.reasoning[sent.reasoning :],
            content=parser.content[sent.content :],
            tool_calls=parser.calls[sent.calls :],
            call_deltas=parser.deltas[sent.deltas :],
            index=index,
            completion=completion,
        )

    def fork(self) -> "Answer":
        """An independent copy of an unfinished answer."""
        return Answer(
            chain=self.chain.fork(),
            detokenizer=self.detokenizer.fork(),
            end_tokens=self.end_tokens,
            max_tokens=self.max_tokens,
            tokens=list(self.tokens),
            logprobs=None if self.logprobs is None else list(self.logprobs),
            parser=self.parser and self.parser.fork(),
            is_held=self.is_held,
            budget=self.budget and copy.copy(self.budget),
            reasoning_tokens=self.reasoning_tokens,
            text=self._text,
        )
