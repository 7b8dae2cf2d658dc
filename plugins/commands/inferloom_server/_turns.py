"""The request that every protocol for conversations is translated to."""

import asyncio
from collections.abc import Callable

import attrs
from pydantic import Field, ValidationError

from inferloom import Model
from inferloom.chat import Conversation
from inferloom_server._answers import Answers
from inferloom_server._bodies import Fields, GenerationBody, JsonObject
from inferloom_server._errors import Refusal
from inferloom_server._options import generation_options, takes_templates
from inferloom_server._service import Service

_OWN_GRAMMARS = ("grammar", "regex", "choices")


class Function(Fields):
    name: str = Field(pattern=r"""^[^\x00-\x1f"\\<>()\[\]{}]{1,128}$""")
    description: str = ""
    parameters: JsonObject = Field({"type": "object", "properties": {}})
    strict: bool = False

    def definition(self) -> JsonObject:
        named = self.model_dump(include=set(Function.model_fields))
        return {"type": "function", "function": named}


def function_of(tool: JsonObject) -> JsonObject:
    """The definition of a tool whose function's fields stand at its top level."""
    try:
        return Function.model_validate(tool).definition()
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"The {problem['loc'][0]} of the tool {tool.get('name')!r:.80}"
        raise Refusal(400, f"{where}: {problem['msg']}.", param="tools") from None


@attrs.frozen(kw_only=True)
class Turn:
    """In the shapes of OpenAI's chat completions, which are the library's too."""

    messages: list[JsonObject]
    tools: list[JsonObject]

    fields: JsonObject
    """Generation options that the protocol spells in a way of its own."""

    defaults: JsonObject = attrs.field(factory=dict)
    """Options for a chat that neither the request nor the server's flags set."""

    def for_library(
        self, service: Service, model: Model, body: GenerationBody
    ) -> tuple[Conversation, JsonObject]:
        """The messages and keywords of `Model.chat`. Call it off the event loop."""
        messages = Conversation(self.messages)
        options = generation_options(service, model, body, self.fields) | {"parse_special": False}
        if takes_templates(model):
            own = (name for name in self.defaults if model.options[name].only_for == "chat")
            options = {name: self.defaults[name] for name in own} | options
        if self.tools:
            options |= {"tools": self.tools, "tool_choice": options.get("tool_choice", "auto")}
            given = [name for name in _OWN_GRAMMARS if name in options]
            if given and options["tool_choice"] != "none":
                raise Refusal(400, f"Tools bring a grammar; give tools or {given[0]}, not both.")
        return messages, options


async def start_turn(
    service: Service, body: GenerationBody, translate: Callable[[], Turn], *, only_one: bool = False
) -> Answers:
    served = service.pick(body.model, "generate")
    messages, options = await asyncio.to_thread(
        lambda: translate().for_library(service, served.model, body)
    )
    if only_one and options.get("n", 1) != 1:
        raise Refusal(400, "This route gives one answer, so n must be 1.", param="n")
    return await Answers.start(service, served, [messages], options)
