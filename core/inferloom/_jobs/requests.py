"""Checks a prompt or a conversation with its options, and lays it out and tokenizes it once."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from inferloom._jobs.chats import Chat
from inferloom._jobs.generation_tasks import Prepared, check_samplers
from inferloom._jobs.infill import infill_tokens
from inferloom._jobs.setup import Prompt, Setup
from inferloom._jobs.translation import decoder_start, source_tokens
from inferloom._options.claimable import own_values
from inferloom._options.option import Option, resolve
from inferloom._options.replies import CHAT_OPTIONS, INFILL_OPTIONS
from inferloom._plugins.guard import guarded
from inferloom.chat._messages import Conversation, Messages
from inferloom.chat._prompter import Rendered
from inferloom.chat._tools import GivenTools, read_tools
from inferloom.errors import ContextOverflow, InvalidInput
from inferloom.tokenizer import check_text

Tools: TypeAlias = GivenTools | None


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
        return self._prepared.setup.room_after(len(self._prepared.decoder_tokens))


class Preparer:
    """Prepares any number of inputs under one set of options."""

    def __init__(self, setup: Setup, given: Mapping[str, Any], tools: Tools = None):
        setup.require("generate")
        names = [name for name, value in given.items() if value is not None]
        if isinstance(given.get("logprobs"), bool):
            given = {**given, "logprobs": 0 if given["logprobs"] else None}
        self._setup = setup
        self._tools = read_tools(tools)
        checked = resolve(setup.options, given, setup.defaults)
        self._given = {name: checked[name] for name in names}
        self._options = _with_defaults(setup, self._given)
        self._own = own_values(self._options, setup.options)

    def check_options(self, *, chat: bool) -> None:
        """Raise what would fail every input, such as a grammar that is wrong."""
        if not chat:
            self._check_plain()
        checked = self._checked_chat() if chat else None
        # A sampler may count on a prompt's last token, so it is shown the shortest that there is.
        check_samplers(self._checked([0], self._options, is_chat=chat, chat=checked))

    def prompt_or_chat(self, given: Prompt | Messages | Request) -> Prepared:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            return self.chat(given)
        return self.prompt(given)  # type: ignore[arg-type]

    def prompt(self, prompt: Prompt | Request) -> Prepared:
        if isinstance(prompt, Request):
            return self._with_new_options(prompt._prepared)
        self._check_plain()
        setup, suffix = self._setup, self._own["suffix"]
        if suffix is not None:
            tokens = infill_tokens(setup, prompt, suffix, self._own["other_files"] or ())
        else:
            tokens = setup.prompt_tokens(prompt, parse_special=self._options["parse_special"])
            if isinstance(prompt, str) and "parse_special" not in self._given:
                setup.notice_spelled_control_token(prompt)
            tokens = source_tokens(setup, self._own, prompt, tokens)
        return self._checked(tokens, self._options, is_chat=False)

    def chat(self, messages: Messages | Request) -> Prepared:
        if isinstance(messages, Request):
            return self._with_new_options(messages._prepared)
        tokens, chat = self._laid_out(messages, self._setup.info.context)
        return self._checked(tokens, self._options, is_chat=True, chat=chat)

    def chat_tokens(self, messages: Messages) -> list[int]:
        return self._laid_out(messages, None)[0]

    def chat_text(self, messages: Messages) -> str:
        return check_text(self._rendered(messages, self._checked_chat(), None).text)

    def _laid_out(self, messages: Messages, limit: int | None) -> tuple[list[int], Chat | None]:
        """A prompt that is far longer than `limit` is refused before all of it is tokenized."""
        chat = self._checked_chat()
        rendered = self._rendered(messages, chat, limit)
        if chat is None:
            tokens = self._setup.prompt_tokens(rendered.text, must_fit=limit is not None)
            return source_tokens(self._setup, self._own, rendered.text, tokens), None
        tokens = self._setup.prompt_tokens(chat.prompter.encode(rendered, limit))
        return tokens, attrs.evolve(chat, start=rendered.start)

    def _rendered(self, messages: Messages, chat: Chat | None, limit: int | None) -> Rendered:
        conversation = Conversation(messages)
        for instruction in self._instructions(self._options).values():
            _last_user_message(conversation)["content"] += f"\n\n{instruction}"
        if chat is None:
            return Rendered(_last_user_message(conversation)["content"], "start")
        return chat.render(conversation, limit)

    def _with_new_options(self, earlier: Prepared) -> Prepared:
        """Options given beside a request replace its own, unless they shaped its tokens."""
        if earlier.setup is not self._setup:
            raise InvalidInput("This request was prepared by another model.")
        given = {**earlier.given, **self._given}
        options = _with_defaults(self._setup, given)
        chat = earlier.chat and attrs.evolve(earlier.chat, options=options)
        settings = self._prompt_settings(earlier.options, earlier.chat)
        if self._tools or self._prompt_settings(options, chat) != settings:
            raise InvalidInput(
                "A request's prompt is fixed. Give tools, and options that shape the prompt such "
                "as template_variables, to prepare()."
            )
        prepared = self._checked(earlier.tokens, options, is_chat=earlier.is_chat, chat=chat)
        return attrs.evolve(prepared, given=given)

    def _prompt_settings(self, options: Mapping[str, Any], chat: Chat | None) -> object:
        own = own_values(options, self._setup.options)
        return (
            [options["parse_special"], options["template_variables"], self._instructions(options)],
            [own[each.name] for each in INFILL_OPTIONS],
            [own["source_language"], own["target_language"]],
            chat.prompt_settings if chat else [own[each.name] for each in CHAT_OPTIONS],
        )

    def _checked(
        self,
        tokens: list[int],
        options: Mapping[str, Any],
        *,
        is_chat: bool,
        chat: Chat | None = None,
    ) -> Prepared:
        self._check_combination(options)
        setup, own = self._setup, own_values(options, self._setup.options)
        setup.check_fits(len(tokens), "Shorten the prompt, or load with a larger context.")
        start = decoder_start(setup, own)
        max_tokens = self._max_tokens(options, len(start.tokens if start else tokens))
        if options["prompt_logprobs"] and options["logprobs"] is None:
            options = {**options, "logprobs": 0}
        return Prepared(
            setup=self._setup,
            tokens=tokens,
            options=options,
            given=self._given,
            max_tokens=max_tokens,
            is_chat=is_chat,
            chat=chat,
            decoder_start=start,
            adapter=setup.adapter(own["adapter"]),
        )

    def _check_plain(self) -> None:
        if self._tools or self._options["template_variables"]:
            raise InvalidInput("tools and template_variables need messages, not a plain prompt.")
        if name := self._first_set(CHAT_OPTIONS):
            raise InvalidInput(f"{name} needs messages, not a plain prompt.")
        if self._own["other_files"] and self._own["suffix"] is None:
            raise InvalidInput("other_files needs a suffix, which may be empty.")
        if name := next(iter(self._instructions(self._options)), None):
            own = [each.name for each in self._setup.samplers[name].options]
            raise InvalidInput(
                f"With {' and '.join(each for each in own if each in self._given)}, the sampler "
                f"{name!r} adds instructions to the last message, which needs chat."
            )

    def _checked_chat(self) -> Chat | None:
        if self._options["parse_special"]:
            raise InvalidInput("parse_special is for plain prompts: a message always stays text.")
        if name := self._first_set(INFILL_OPTIONS):
            raise InvalidInput(f"{name} is for plain prompts, not for messages.")
        if self._setup.takes_templates:
            return Chat(setup=self._setup, options=self._options, offered=self._tools)
        if self._tools or self._options["template_variables"] or self._first_set(CHAT_OPTIONS):
            raise InvalidInput(
                f"{self._first_set(CHAT_OPTIONS) or 'tools and template_variables'} can act only "
                "through a chat template, which this model does not use."
            )
        return None

    def _first_set(self, options: Iterable[Option]) -> str | None:
        return next((each.name for each in options if self._own[each.name] != each.default), None)

    def _instructions(self, options: Mapping[str, Any]) -> dict[str, str]:
        """What each sampler wants added to the last user message."""
        return {
            name: text
            for name, kind in self._setup.samplers.items()
            if kind.instructions and (text := guarded("sampler", name, kind.instructions, options))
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
        context = self._setup.info.decoder_context or self._setup.info.context
        asked: int | None = options["max_tokens"]
        room = self._setup.room_after(prompt_length)
        if asked is not None and asked > room and asked == self._setup.defaults.get("max_tokens"):
            asked = None  # a model's default limit shrinks to fit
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


def _with_defaults(setup: Setup, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option's value, from those that the caller gave, which are checked already."""
    options = {**resolve(setup.options, {}, setup.defaults), **given}
    if "beams" not in given and "temperature" in given and given["temperature"] > 0:
        options["beams"] = None  # asking to sample overrides a model's default of beam search
    return options


def _last_user_message(messages: Conversation) -> dict[str, Any]:
    for message in reversed(messages):
        if message["role"] == "user":
            return message
    raise InvalidInput("The conversation has no message with the role 'user'.")
