"""Embeddings, in OpenAI's and in llama-server's form, reranking and classifying."""

import asyncio
import base64
from collections.abc import Iterator
from typing import Any

import attrs
from fastapi import APIRouter, Response

from inferloom import Model
from inferloom.arrays import Floats
from inferloom.errors import ContextOverflow
from inferloom_command_kit import normalized
from inferloom_server import _inputs
from inferloom_server._bodies import (
    ClassifyBody,
    EmbeddingBody,
    EncodingBody,
    JsonObject,
    RerankBody,
)
from inferloom_server._errors import Refusal
from inferloom_server._json import JsonResponse, respond_off_the_loop
from inferloom_server._reading import JsonRoute
from inferloom_server._service import Served, Service, TheService

router = APIRouter(route_class=JsonRoute)


@attrs.frozen(kw_only=True)
class _Embedded:
    vectors: list[Floats]
    """For each input one vector, or without pooling a row for each token."""

    token_count: int


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingBody, service: TheService) -> Response:
    if service.settings.pooling == "none":
        raise Refusal(400, "With --pooling none there is a vector for each token: use /embedding.")
    served = _embedder(service, body)
    embedded = await _embed(service, served, body)

    def written(vector: Floats) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def listing() -> JsonObject:
        data = [
            {"object": "embedding", "index": index, "embedding": written(vector)}
            for index, vector in enumerate(embedded.vectors)
        ]
        return _listing(served, embedded.token_count) | {"data": data}

    return await respond_off_the_loop(listing)


@router.post("/embedding")
@router.post("/embeddings", include_in_schema=False)
async def native_embedding(body: EmbeddingBody, service: TheService) -> Response:
    embedded = await _embed(service, _embedder(service, body), body)
    results = (
        {"index": index, "embedding": rows.reshape(-1, rows.shape[-1]).tolist()}
        for index, rows in enumerate(embedded.vectors)
    )
    return await respond_off_the_loop(lambda: list(results))


def _embedder(service: Service, body: EmbeddingBody) -> Served:
    service.report_unknown(body.others)
    served = service.pick(body.model, "embed")
    width = served.model.info.embedding_width
    if width and (body.dimensions or 0) > width:
        reason = f"{served.name} gives vectors of at most {width} dimensions."
        raise Refusal(400, reason, param="dimensions")
    return served


def _shared_options(service: Service, served: Served, body: EncodingBody) -> JsonObject:
    truncate = service.settings.truncate if body.truncate is None else body.truncate
    return {"truncate": truncate, "adapter": body.adapter or served.adapter}


async def _embed(service: Service, served: Served, body: EmbeddingBody) -> _Embedded:
    model, settings = served.model, service.settings
    options = _shared_options(service, served, body)
    options |= body.model_dump(include={"prompt", "prompt_name", "parse_special"})

    def all_tokens() -> Iterator[list[int]]:
        for index, given in enumerate(_inputs.inputs_of(body.input)):
            try:
                yield tokens(given)
            except ContextOverflow as error:
                raise ContextOverflow(f"Input at index {index}: {error}") from None

    def tokens(given: _inputs.Input) -> list[int]:
        if isinstance(given, str):
            return model.embed_tokens(given, **options)
        if options["truncate"]:
            return _inputs.encode_start(
                model.tokenizer, given, model.info.context, body.parse_special
            )
        return _encoded(model, given, parse_special=body.parse_special)

    inputs: list[Any] = await asyncio.to_thread(list, all_tokens())
    if settings.pooling == "none":
        if body.dimensions not in (None, model.info.embedding_width):
            raise Refusal(400, "With --pooling none, vectors are not cut.", param="dimensions")
        vectors = [await asyncio.to_thread(model.token_states, each, **options) for each in inputs]
    else:
        norm = settings.embd_normalize if body.embd_normalize is None else body.embd_normalize
        pooled = await model.aembed(
            inputs, normalize=False, pooling=settings.pooling, dimensions=body.dimensions, **options
        )
        vectors = list(normalized(pooled, norm))
    token_count = sum(min(len(ids), model.info.context) for ids in inputs)
    return _Embedded(vectors=vectors, token_count=token_count)


@router.post("/v1/classify")
@router.post("/classify", include_in_schema=False)
async def classify(body: ClassifyBody, service: TheService) -> Response:
    service.report_unknown(body.others)
    served = service.pick(body.model, "classify", "tag")
    model, options = served.model, _shared_options(service, served, body)
    key, run = ("entities", model.atag) if "tag" in model.info.jobs else ("labels", model.aclassify)
    if key == "entities" and body.top_n is not None:
        raise Refusal(400, f"{served.name} finds entities, so it takes no top_n.", param="top_n")
    results = await run([body.input] if isinstance(body.input, str) else body.input, **options)

    def listing() -> JsonObject:
        data = [
            {"index": index, key: list(map(attrs.asdict, found[: body.top_n]))}
            for index, found in enumerate(results)
        ]
        return {"object": "list", "model": served.name, "data": data}

    return await respond_off_the_loop(listing)


@router.post("/v1/rerank")
@router.post("/rerank", include_in_schema=False)
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
async def rerank(body: RerankBody, service: TheService) -> Response:
    service.report_unknown(body.others)
    served = service.pick(body.model, "rerank")
    model = served.model
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    await asyncio.to_thread(_check_query, model, body.query)
    ranked = await model.arerank(
        body.query, texts, prompt=body.prompt, **_shared_options(service, served, body)
    )
    token_count = sum(each.prompt_tokens for each in ranked)
    results = [{"index": each.index, "relevance_score": each.score} for each in ranked]
    return JsonResponse(_listing(served, token_count) | {"results": results[: body.top_n]})


def _check_query(model: Model, query: str) -> None:
    """It has to fit even with truncation, since all of it would be copied for each document."""
    ids = _encoded(model, query, add_special=False)
    if len(ids) > model.info.context:
        raise ContextOverflow(
            f"The query's {len(ids)} tokens exceed the context of {model.info.context}."
        )


def _encoded(
    model: Model, given: _inputs.Input, *, add_special: bool = True, parse_special: bool = False
) -> list[int]:
    return _inputs.encode(
        model.tokenizer,
        given,
        add_special=add_special,
        parse_special=parse_special,
        context=model.info.context,
    )


def _listing(served: Served, token_count: int) -> JsonObject:
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    return {"object": "list", "model": served.name, "usage": usage}
