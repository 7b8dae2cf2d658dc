"""Checks a prompt or a conversation, and makes the task that generates from it."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from inferloom._jobs.answer import Answer, Generation
from inferloom._jobs.beams import BeamSearch
from inferloom._jobs.chain import make_chain
from inferloom._jobs.sampling import Sampling
from inferloom._jobs.setup import Prompt, Setup
from inferloom._jobs.text import TextBuilder
from inferloom._options.option import resolve
from inferloom.errors import ContextOverflow, InvalidInput
from inferloom.sampling import SamplerContext

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = list[Mapping[str, Any]] | None


class Generator:
    """Makes tasks for any number of prompts under one set of options."""

    def __init__(self, setup: Setup, given: Mapping[str, Any], tools: Tools = None):
        setup.require("generate")
        if isinstance(given.get("logprobs"), bool):
            given = {**given, "logprobs": 0 if given["logprobs"] else None}
        self._setup = setup
        self._tools = tools
        self._options = resolve(setup.options, given, setup.defaults)
        self._check_combination()

    def check_options(self, *, chat: bool) -> None:
        """Raise now what would otherwise fail every input, such as a grammar that is wrong."""
        setup = self._setup
        if chat:
            self._check_chat()
        else:
            self._check_plain()
        self._task([0], starts_text=chat or setup.info.is_encoder_decoder)

    def for_prompt(self, prompt: Prompt) -> Generation:
        self._check_plain()
        tokens = self._setup.prompt_tokens(prompt, parse_special=self._options["parse_special"])
        return self._task(tokens, starts_text=self._setup.info.is_encoder_decoder)

    def for_chat(self, messages: Messages) -> Generation:
        return self._task(self.chat_tokens(messages), starts_text=True)

    def chat_tokens(self, messages: Messages) -> list[int]:
        from inferloom.chat import check_messages

        setup = self._setup
        self._check_chat()
        checked = check_messages(messages)
        for instruction in self._instructions():
            _last_user_message(checked)["content"] += f"\n\n{instruction}"
        if setup.template is None:
            return setup.prompt_tokens(_last_user_message(checked)["content"])
        variables = self._options["template_variables"]
        return setup.prompt_tokens(
            setup.template.encode(checked, tools=self._tools, variables=variables)
        )

    def _check_plain(self) -> None:
        if self._tools or self._options["template_variables"]:
            raise InvalidInput("tools and template_variables need messages, not a plain prompt.")
        if self._instructions():
            raise InvalidInput(
                "An option that instructs the model, such as describe_schema, needs chat."
            )

    def _check_chat(self) -> None:
        if self._options["parse_special"]:
            raise InvalidInput("parse_special is for plain prompts: a message always stays text.")
        if self._setup.template is None and (self._tools or self._options["template_variables"]):
            raise InvalidInput(
                "tools and template_variables need a chat template, which this model does not use."
            )
        if self._tools and self._setup.template and "tools" not in self._setup.template.source:
            raise InvalidInput(
                "This model's chat template knows no tools, so the model would never see them. "
                "Describe them in a message, or give a template that lays them out."
            )

    def _instructions(self) -> list[str]:
        kinds = self._setup.samplers.values()
        texts = (kind.instructions(self._options) for kind in kinds if kind.instructions)
        return [text for text in texts if text]

    def _check_combination(self) -> None:
        options = self._options
        beams, n = options["beams"], options["n"]
        if beams is not None and (n or 1) > beams:
            raise InvalidInput(f"n={n} answers cannot come from beams={beams}.")
        for name in ("length_penalty", "early_stopping"):
            usual = (self._setup.options[name].default, self._setup.defaults.get(name))
            if beams is None and options[name] not in usual:
                raise InvalidInput(f"{name} acts only on beam search. Set beams, or leave it out.")
        if (beams or 1) > 1 and options["max_tokens"] == 0:
            raise InvalidInput("Beam search needs max_tokens of at least 1.")
        if options["prompt_logprobs"]:
            if self._setup.info.is_encoder_decoder:
                raise InvalidInput("An encoder gives no prompt_logprobs. Use score() for a target.")
            options["logprobs"] = options["logprobs"] or 0

    def _task(self, tokens: list[int], *, starts_text: bool) -> Generation:
        setup, options = self._setup, self._options
        max_tokens = self._max_tokens(len(tokens))
        two_sided = setup.info.is_encoder_decoder
        prompt, source = ([setup.start_token], tokens) if two_sided else (tokens, [])
        seed = random.SystemRandom().getrandbits(64) if options["seed"] is None else options["seed"]
        drops_leading_space = starts_text and setup.tokenizer.adds_leading_space

        def answer(index: int) -> Answer:
            context = SamplerContext(
                tokenizer=setup.tokenizer,
                vocabulary_size=setup.info.vocabulary_size,
                prompt=() if two_sided else tokens,
                max_tokens=max_tokens,
                drops_leading_space=drops_leading_space,
                random=random.Random(f"{seed:x}/{index}").random,
            )
            return Answer(
                chain=make_chain(setup.samplers, options, context),
                builder=TextBuilder(
                    setup.tokenizer,
                    options["stop"],
                    drop_leading_space=drops_leading_space,
                    show_special=options["show_special"],
                ),
                end_tokens=setup.tokenizer.end_tokens,
                max_tokens=max_tokens,
                logprobs=None if options["logprobs"] is None else [],
            )

        if (options["beams"] or 1) > 1:
            return BeamSearch(options, prompt, source, answer(0))
        return Sampling(options, prompt, source, [answer(i) for i in range(options["n"] or 1)])

    def _max_tokens(self, prompt_length: int) -> int:
        context = self._setup.info.context
        asked: int | None = self._options["max_tokens"]
        self._setup.check_fits(prompt_length, "Shorten the prompt, or load with a larger context.")
        room = context if self._setup.info.is_encoder_decoder else context - prompt_length
        if room == 0 and asked != 0:
            raise ContextOverflow(
                f"{prompt_length} prompt tokens fill the context of {context}, which leaves no "
                "room for an answer. Shorten the prompt, or load with a larger context."
            )
        if asked is not None and asked > room:
            raise ContextOverflow(
                f"{prompt_length} prompt tokens and max_tokens={asked} exceed the context of "
                f"{context}. Set max_tokens to {room} or less, or load with a larger context."
            )
        return room if asked is None else asked


def _last_user_message(messages: list[dict[str, Any]]) -> dict[str, Any]:
    for message in messages[::-1]:
        if message["role"] == "user":
            return message
    raise InvalidInput("The conversation has no message with the role 'user'.")
