"""Checks a prompt or a conversation with its options, and lays it out and tokenizes it once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from inferloom._jobs.generation_tasks import Prepared, check_samplers
from inferloom._jobs.guarded_sampler import guarded
from inferloom._jobs.setup import Prompt, Setup
from inferloom._options.option import resolve
from inferloom.chat._messages import Conversation, Messages
from inferloom.errors import ContextOverflow, InvalidInput

Tools: TypeAlias = list[Mapping[str, Any]] | None


@attrs.frozen(eq=False, repr=False)
class Request:
    """A checked and tokenized input, made by `Model.prepare`. It can be run any number of times."""

    _prepared: Prepared

    def __repr__(self) -> str:
        return f"<inferloom.Request of {len(self._prepared.tokens)} tokens>"

    @property
    def tokens(self) -> list[int]:
        """The prompt's ids. For an encoder-decoder, the encoder's input."""
        return list(self._prepared.tokens)

    @property
    def room(self) -> int:
        """The most tokens that the context leaves for an answer."""
        return self._prepared.setup.room_after(len(self._prepared.tokens))


class Preparer:
    """Prepares any number of inputs under one set of options."""

    def __init__(self, setup: Setup, given: Mapping[str, Any], tools: Tools = None):
        setup.require("generate")
        names = [name for name, value in given.items() if value is not None]
        if isinstance(given.get("logprobs"), bool):
            given = {**given, "logprobs": 0 if given["logprobs"] else None}
        self._setup = setup
        self._tools = tools
        self._options = resolve(setup.options, given, setup.defaults)
        self._given = {name: self._options[name] for name in names}

    def check_options(self, *, chat: bool) -> None:
        """Raise what would fail every input, such as a grammar that is wrong."""
        if chat:
            self._check_chat()
        else:
            self._check_plain()
        self._check_combination(self._options)
        longest = self._max_tokens(self._options, prompt_length=1)
        # A sampler may count on a prompt's last token, so it is shown the shortest that there is.
        check_samplers(self._prepared([0], self._options, longest, is_chat=chat))

    def prompt_or_chat(self, given: Prompt | Messages | Request) -> Prepared:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            return self.chat(given)
        return self.prompt(given)  # type: ignore[arg-type]

    def prompt(self, prompt: Prompt | Request) -> Prepared:
        if isinstance(prompt, Request):
            return self._with_new_options(prompt._prepared)
        self._check_plain()
        tokens = self._setup.prompt_tokens(prompt, parse_special=self._options["parse_special"])
        return self._checked(tokens, self._options, is_chat=False)

    def chat(self, messages: Messages | Request) -> Prepared:
        if isinstance(messages, Request):
            return self._with_new_options(messages._prepared)
        tokens = self.chat_tokens(messages, limit=self._setup.info.context)
        return self._checked(tokens, self._options, is_chat=True)

    def chat_tokens(self, messages: Messages, limit: int | None = None) -> list[int]:
        """A prompt that is far longer than `limit` is refused before all of it is tokenized."""
        setup = self._setup
        self._check_chat()
        conversation = Conversation(messages)
        for instruction in self._instructions(self._options).values():
            _last_user_message(conversation)["content"] += f"\n\n{instruction}"
        if setup.template is None:
            text = _last_user_message(conversation)["content"]
            return setup.prompt_tokens(text, must_fit=limit is not None)
        variables = self._options["template_variables"]
        return setup.prompt_tokens(
            setup.template.encode(conversation, tools=self._tools, variables=variables, limit=limit)
        )

    def _with_new_options(self, earlier: Prepared) -> Prepared:
        """Options given beside a request replace its own, unless they shaped its tokens."""
        if earlier.setup is not self._setup:
            raise InvalidInput("This request was prepared by another model.")
        options = {**earlier.options, **self._given}
        if self._tools or self._prompt_settings(options) != self._prompt_settings(earlier.options):
            raise InvalidInput(
                "A request's prompt is fixed. Give tools, and options that shape the prompt such "
                "as template_variables, to prepare()."
            )
        return self._checked(earlier.tokens, options, is_chat=earlier.is_chat)

    def _prompt_settings(self, options: Mapping[str, Any]) -> object:
        return options["parse_special"], options["template_variables"], self._instructions(options)

    def _checked(self, tokens: list[int], options: Mapping[str, Any], *, is_chat: bool) -> Prepared:
        self._check_combination(options)
        max_tokens = self._max_tokens(options, len(tokens))
        return self._prepared(tokens, options, max_tokens, is_chat=is_chat)

    def _prepared(
        self, tokens: list[int], options: Mapping[str, Any], max_tokens: int, *, is_chat: bool
    ) -> Prepared:
        if options["prompt_logprobs"] and options["logprobs"] is None:
            options = {**options, "logprobs": 0}
        return Prepared(
            setup=self._setup,
            tokens=tokens,
            options=options,
            max_tokens=max_tokens,
            is_chat=is_chat,
        )

    def _check_plain(self) -> None:
        if self._tools or self._options["template_variables"]:
            raise InvalidInput("tools and template_variables need messages, not a plain prompt.")
        if name := next(iter(self._instructions(self._options)), None):
            own = [each.name for each in self._setup.samplers[name].options]
            raise InvalidInput(
                f"With {' and '.join(each for each in own if each in self._given)}, the sampler "
                f"{name!r} adds instructions to the last message, which needs chat."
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

    def _instructions(self, options: Mapping[str, Any]) -> dict[str, str]:
        """What each sampler wants added to the last user message."""
        return {
            name: text
            for name, kind in self._setup.samplers.items()
            if kind.instructions and (text := guarded(name, kind.instructions, options))
        }

    def _check_combination(self, options: Mapping[str, Any]) -> None:
        beams, n = options["beams"], options["n"]
        if beams is not None and (n or 1) > beams:
            raise InvalidInput(f"n={n} answers cannot come from beams={beams}.")
        for name in ("length_penalty", "early_stopping"):
            usual = (self._setup.options[name].default, self._setup.defaults.get(name))
            if beams is None and options[name] not in usual:
                raise InvalidInput(f"{name} acts only on beam search. Set beams, or leave it out.")
        if (beams or 1) > 1 and options["max_tokens"] == 0:
            raise InvalidInput("Beam search needs max_tokens of at least 1.")
        if options["prompt_logprobs"] and self._setup.info.is_encoder_decoder:
            raise InvalidInput("An encoder gives no prompt_logprobs. Use score() for a target.")

    def _max_tokens(self, options: Mapping[str, Any], prompt_length: int) -> int:
        context = self._setup.info.context
        asked: int | None = options["max_tokens"]
        self._setup.check_fits(prompt_length, "Shorten the prompt, or load with a larger context.")
        room = self._setup.room_after(prompt_length)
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


def _last_user_message(messages: Conversation) -> dict[str, Any]:
    for message in reversed(messages):
        if message["role"] == "user":
            return message
    raise InvalidInput("The conversation has no message with the role 'user'.")
