"""From a prepared input to the task that generates from it."""

import random
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom._engine.pages import Keep
from inferloom._engine.task import Work
from inferloom._jobs.answer import Answer
from inferloom._jobs.beams import BeamSearch
from inferloom._jobs.chats import Chat
from inferloom._jobs.decoding import Decoding
from inferloom._jobs.detokenizer import Detokenizer
from inferloom._jobs.generation import GenerationTask
from inferloom._jobs.sampler_chain import SamplerChain, make_chain
from inferloom._jobs.setup import Adapter, Setup
from inferloom._jobs.thinking import ThoughtBudget
from inferloom._jobs.translation import DecoderStart
from inferloom.backend import Readout
from inferloom.replies._parser import ReplyParser
from inferloom.sampling import SamplerContext

_LONGEST_ANSWER_OPENING = 32  # the tokens that a template puts after the last message
_TOKENS_IN_DOUBT = 8  # a prompt's last tokens, which may change when more text follows
_MOST_CANDIDATES = 256  # the limit of `Batch.top_k`


@attrs.frozen(kw_only=True)
class Prepared:
    """An input that has passed every check, with the value of every option."""

    setup: Setup
    tokens: list[int]
    options: Mapping[str, Any]
    given: Mapping[str, Any]
    """Those of the options that the caller set."""
    max_tokens: int
    is_chat: bool

    chat: Chat | None = None
    """None for a plain prompt, and for a chat that goes through no template."""

    decoder_start: DecoderStart | None = None
    """Of an encoder-decoder, whose `tokens` go to the encoder."""

    adapter: Adapter = attrs.field(factory=Adapter)

    @property
    def decoder_tokens(self) -> list[int]:
        return self.decoder_start.tokens if self.decoder_start else self.tokens


def generation_task(prepared: Prepared) -> GenerationTask:
    setup, options = prepared.setup, prepared.options
    branch_count = options["beams"] or options["n"] or 1
    if start := prepared.decoder_start:
        # The decoder's prompt is short, so there is no prefix worth keeping.
        work = Work(
            tokens=start.tokens,
            encoder_input=prepared.tokens,
            wanted_from=len(start.tokens) - 1,
            branch_count=branch_count,
        )
    else:
        needs_snapshots = setup.info.cache_bytes_per_sequence > 0
        work = Work(
            tokens=prepared.tokens,
            wanted_from=0 if options["prompt_logprobs"] else len(prepared.tokens) - 1,
            reuse_prefix=options["reuse_prefix"],
            keep=Keep.LONG,
            divergence_points=_divergence_points(prepared) if needs_snapshots else [],
            branch_count=branch_count,
        )
    work = prepared.adapter.on(work)
    seed = random.SystemRandom().getrandbits(64) if options["seed"] is None else options["seed"]
    if (options["beams"] or 1) > 1:
        first = _new_answer(prepared, seed, 0)
        return BeamSearch(work, options, first, setup.decoder_rules, start.forced if start else 0)
    answers = [_new_answer(prepared, seed, index) for index in range(options["n"] or 1)]
    return Decoding(_with_least_readout(work, prepared, answers[0].chain), options, answers)


def check_samplers(prepared: Prepared) -> None:
    """A sampler checks its options as it is made: a grammar is compiled, a bias looked up."""
    setup = prepared.setup
    make_chain(
        setup.samplers, prepared.options, setup.defaults, _context(prepared, random.Random())
    )


def _with_least_readout(work: Work, prepared: Prepared, chain: SamplerChain) -> Work:
    """Whole rows of logits are costly to fetch, and would be searched on one thread."""
    setup, options = prepared.setup, prepared.options
    if options["logprobs"] is not None:
        return work
    if chain.takes_argmax:
        return attrs.evolve(work, readout=Readout.ARGMAX)
    count, most = chain.candidates, min(_MOST_CANDIDATES, setup.info.vocabulary_size - 1)
    return attrs.evolve(work, top_k=count) if setup.has_top_k and count and count <= most else work


def _divergence_points(prepared: Prepared) -> list[int]:
    """The next turn repeats the messages, but often not how the template opened this answer."""
    tokens, tokenizer = prepared.tokens, prepared.setup.tokenizer
    opening = range(max(0, len(tokens) - _LONGEST_ANSWER_OPENING), len(tokens))
    ends = (at for at in reversed(opening) if tokens[at] in tokenizer.end_tokens)
    last = next(ends, max(0, len(tokens) - _TOKENS_IN_DOUBT))
    markers = tokenizer.control_tokens if prepared.is_chat else ()
    return [*(at for at in range(last) if tokens[at] in markers), last]


def _new_answer(prepared: Prepared, seed: int, index: int) -> Answer:
    setup, options, chat = prepared.setup, prepared.options, prepared.chat
    context = _context(prepared, random.Random(f"{seed:x}/{index}"))
    banned = setup.decoder_rules.banned
    answer = Answer(
        chain=make_chain(setup.samplers, options, setup.defaults, context, banned),
        detokenizer=Detokenizer(
            setup.tokenizer,
            options["stop"] + (chat.stop if chat else ()),
            drop_leading_space=context.drops_leading_space,
            show_special=options["show_special"],
            markers=chat.reply.markers.values() if chat else (),
        ),
        end_tokens=setup.tokenizer.end_tokens,
        max_tokens=prepared.max_tokens,
        logprobs=None if options["logprobs"] is None else [],
    )
    if chat is not None:
        reply = chat.reply
        answer.parser = ReplyParser(reply, inline=chat.thinks_inline, apart=chat.thinks_apart)
        answer.is_held = reply.is_held or reply.must_call
        if chat.thought_tokens is not None:
            answer.budget = ThoughtBudget.of(
                reply, chat.thought_tokens, prepared.max_tokens, chat.prompter.tokens_of
            )
            answer.budget.update(answer.parser, 0, 0)
    return answer


def _context(prepared: Prepared, generator: random.Random) -> SamplerContext:
    tokenizer, info = prepared.setup.tokenizer, prepared.setup.info
    prompt, starts_new_text = prepared.tokens, prepared.is_chat
    if start := prepared.decoder_start:
        prompt, starts_new_text = start.tokens[1:], len(start.tokens) == 1 + start.forced
    return SamplerContext(
        tokenizer=tokenizer,
        vocabulary_size=info.vocabulary_size,
        prompt=prompt,
        max_tokens=prepared.max_tokens,
        drops_leading_space=starts_new_text and tokenizer.adds_leading_space,
        random=generator.random,
        reply=prepared.chat.reply if prepared.chat else None,
    )
