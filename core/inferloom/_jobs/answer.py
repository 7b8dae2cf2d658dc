"""An answer in the making: its tokens, its text and its samplers."""

import attrs

from inferloom._jobs.detokenizer import Detokenizer
from inferloom._jobs.sampler_chain import SamplerChain
from inferloom.results import FinishReason, TokenLogprob


@attrs.define(kw_only=True, eq=False)
class Answer:
    chain: SamplerChain
    detokenizer: Detokenizer
    end_tokens: frozenset[int]
    max_tokens: int
    logprobs: list[TokenLogprob] | None
    tokens: list[int] = attrs.field(factory=list)
    finish_reason: FinishReason | None = None

    @property
    def decode_steps(self) -> int:
        """The first token comes with the prefill. An end token takes a step, but is not kept."""
        met_end_token = self.finish_reason == "stop" and self.detokenizer.stop_string is None
        return len(self.tokens) if met_end_token else max(0, len(self.tokens) - 1)

    def add(self, token: int, logprob: TokenLogprob | None) -> str:
        """Take a token and return the text that it releases."""
        if token in self.end_tokens:
            self.finish_reason = "stop"
            return self.detokenizer.flush()
        self.chain.accept(token)
        self.tokens.append(token)
        if self.logprobs is not None and logprob is not None:
            self.logprobs.append(logprob)
        text = self.detokenizer.add(token)
        if self.detokenizer.stop_string is not None:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish_reason = "length"
            text += self.detokenizer.flush()
        return text

    def fork(self) -> "Answer":
        """An independent copy of an unfinished answer."""
        return Answer(
            chain=self.chain.fork(),
            detokenizer=self.detokenizer.fork(),
            end_tokens=self.end_tokens,
            max_tokens=self.max_tokens,
            tokens=list(self.tokens),
            logprobs=None if self.logprobs is None else list(self.logprobs),
        )
