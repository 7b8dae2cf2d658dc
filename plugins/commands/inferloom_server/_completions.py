"""Plain prompts: OpenAI's `/v1/completions`, llama-server's `/completion` and `/infill`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fastapi import APIRouter, Response

from inferloom import Chunk, Completion, Model
from inferloom_openai import Responder, logprob_entries, spelled, timings
from inferloom_server import _inputs
from inferloom_server._answers import Answers
from inferloom_server._bodies import CompletionBody, InfillBody, JsonObject, NativeCompletionBody
from inferloom_server._errors import Refusal
from inferloom_server._events import EventStream
from inferloom_server._openai import openai_response
from inferloom_server._options import generation_options, settings_in_force
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Service, TheService

router = APIRouter(route_class=JsonRoute)


class _Prompt(NamedTuple):
    given: _inputs.Input
    ids: list[int]

    def for_library(self, options: JsonObject) -> str | list[int]:
        """Language codes go around a text, which only the library knows how to do."""
        has_languages = options.keys() & {"source_language", "target_language"}
        return self.given if has_languages and isinstance(self.given, str) else self.ids


def _prepare(
    service: Service, model: Model, body: CompletionBody | NativeCompletionBody
) -> tuple[JsonObject, list[_Prompt]]:
    """As in llama-server, a plain prompt may spell control tokens unless it asks otherwise."""
    options = generation_options(service, model, body)
    parse_special = model.options["parse_special"].checked(options.get("parse_special", True))

    def encode(given: _inputs.Input) -> _Prompt:
        ids = _inputs.encode(
            model.tokenizer,
            given,
            add_special="suffix" not in options,  # the library puts those before its markers
            parse_special=parse_special,
            context=model.info.context,
        )
        return _Prompt(given=given, ids=ids if given else [])

    return options, list(map(encode, _inputs.inputs_of(body.prompt)))


@router.post("/v1/completions")
async def completions(body: CompletionBody, service: TheService) -> Response:
    served = service.pick(body.model, "generate")
    options, prompts = await asyncio.to_thread(_prepare, service, served.model, body)
    options["prompt_logprobs"] = body.echo and options["logprobs"] is not None
    if body.echo and "suffix" in options:
        raise Refusal(400, "Give echo or suffix, not both.", param="echo")
    answers = await Answers.start(
        service, served, [each.for_library(options) for each in prompts], options
    )
    responder = Responder.for_prompts(served.model, served.name, prompts, options, echo=body.echo)
    return await openai_response(answers, body, responder)


@router.post("/completion")
@router.post("/completions", include_in_schema=False)
async def native_completion(body: NativeCompletionBody, service: TheService) -> Response:
    served = service.pick(body.model, "generate")
    options, prompts = await asyncio.to_thread(_prepare, service, served.model, body)
    answers = await Answers.start(
        service, served, [each.for_library(options) for each in prompts], options
    )
    return await _native_response(answers, body, options)


@router.post("/infill")
async def infill(body: InfillBody, service: TheService) -> Response:
    served = service.pick(body.model, "generate")
    files = [(each.filename, each.text) for each in body.input_extra]
    fields = {"suffix": body.input_suffix, "other_files": files}
    options = await asyncio.to_thread(generation_options, service, served.model, body, fields)
    answers = await Answers.start(service, served, [body.input_prefix + body.prompt], options)
    return await _native_response(answers, body, options)


async def _native_response(
    answers: Answers, body: NativeCompletionBody | InfillBody, options: JsonObject
) -> Response:
    model = answers.served.model

    def content(index: int, part: Chunk | Completion) -> JsonObject:
        result = {
            "index": index,
            "content": part.text,
            "tokens": part.tokens if body.stream or body.return_tokens else [],
            "stop": False,
        }
        if part.logprobs:
            result["completion_probabilities"] = logprob_entries(model.tokenizer, part.logprobs)
        return result

    def summary(index: int) -> JsonObject:
        ids = answers.requests[index // answers.per_prompt].tokens
        return _ending(model, answers.done[index]) | {
            "model": answers.served.name,
            "prompt": spelled(model.tokenizer, ids, show_special=True),
            "generation_settings": settings_in_force(model, options),
        }

    def whole() -> Any:
        results = [content(*each) | summary(each[0]) for each in sorted(answers.done.items())]
        return results[0] if len(results) == 1 else results

    async def events() -> AsyncIterator[JsonObject]:
        async for chunk in answers:
            if chunk.text or chunk.tokens:
                yield content(chunk.index, chunk)
            if chunk.completion:
                yield {"index": chunk.index, "content": "", "tokens": []} | summary(chunk.index)

    return EventStream(answers, events()) if body.stream else await answers.whole(whole)


def _ending(model: Model, done: Completion) -> JsonObject:
    given, made = done.usage.prompt_tokens, len(done.tokens)
    held = made if model.info.is_encoder_decoder else given + made
    at_limit = done.finish_reason == "length"
    return {
        "stop": True,
        "stop_type": "limit" if at_limit else "eos" if done.stop_string is None else "word",
        "stopping_word": done.stop_string or "",
        "truncated": at_limit and held >= (model.info.decoder_context or model.info.context),
        "tokens_predicted": made,
        "tokens_evaluated": given,
        "tokens_cached": done.usage.cached_tokens,
        "timings": timings(done),
    }
