"""OpenAI's `/v1/chat/completions`, and llama-server's view of the prompt that it would run."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from inferloom_openai import Responder
from inferloom_server._bodies import (
    FailFast,
    Fields,
    GenerationBody,
    JsonObject,
    TopCount,
    described,
)
from inferloom_server._json import respond_off_the_loop
from inferloom_server._openai import openai_response
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Service, TheService
from inferloom_server._turns import Function, Turn, start_turn

router = APIRouter(route_class=JsonRoute)


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    CALL: ClassVar[str] = "chat"

    messages: Annotated[list[JsonObject], FailFast] = Field(
        examples=[[{"role": "user", "content": "Hello"}]]
    )
    tools: Annotated[list[Tool], FailFast] = Field([])
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool,
        described('"auto", "none", "required" or {"function": {"name": ...}}'),
    ] = "auto"
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else super().top_count


def _turn(service: Service, body: ChatBody) -> Turn:
    choice, last = body.tool_choice, body.messages[-1] if body.messages else {}
    fields: dict[str, Any] = {}
    if choice != "auto":
        fields["tool_choice"] = (
            {"name": choice.function.name} if isinstance(choice, Tool) else choice
        )
    # This route's clients expect <think> text in the content.
    defaults: dict[str, Any] = {"reasoning_format": "none"}
    if service.settings.prefills and last.get("role") == "assistant" and not last.get("tool_calls"):
        defaults["continue_final_message"] = True
    tools = [tool.function.definition() for tool in body.tools]
    return Turn(messages=body.messages, tools=tools, fields=fields, defaults=defaults)


@router.post("/v1/chat/completions")
@router.post("/chat/completions", include_in_schema=False)
async def chat_completions(body: ChatBody, service: TheService) -> Response:
    answers = await start_turn(service, body, lambda: _turn(service, body))
    served = answers.served
    responder = Responder.for_chat(served.model, served.name, answers.per_prompt)
    return await openai_response(answers, body, responder)


@router.post("/apply-template")
async def apply_template(body: ChatBody, service: TheService) -> Response:
    model = service.pick(body.model, "generate").model

    def laid_out() -> JsonObject:
        messages, options = _turn(service, body).for_library(service, model, body)
        return {"prompt": model.chat_text(messages, **options)}

    return await respond_off_the_loop(laid_out)
