"""Embeddings, in OpenAI's and in llama-server's form, and reranking."""

import asyncio
import base64
from typing import Any

import attrs
from fastapi import APIRouter, Response

from inferloom import Model
from inferloom.arrays import Floats
from inferloom.errors import ContextOverflow
from inferloom_command_kit import normalized
from inferloom_server import _inputs
from inferloom_server._bodies import EmbeddingBody, JsonObject, RerankBody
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
    embedded = await _embed(service, served.model, body)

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
    embedded = await _embed(service, _embedder(service, body).model, body)
    results = (
        {"index": index, "embedding": rows.reshape(-1, rows.shape[-1]).tolist()}
        for index, rows in enumerate(embedded.vectors)
    )
    return await respond_off_the_loop(lambda: list(results))


def _embedder(service: Service, body: EmbeddingBody) -> Served:
    service.report_unknown(body.others)
    served = service.pick(body.model, "embed")
    width = served.model.info.embedding_width
    if width and body.dimensions not in (None, width):
        reason = f"{served.name} gives vectors of {width} dimensions, and no others."
        raise Refusal(400, reason, param="dimensions")
    return served


async def _embed(service: Service, model: Model, body: EmbeddingBody) -> _Embedded:
    given = _inputs.inputs_of(body.input)
    encode = _truncated if body.truncate else _encoded
    inputs: list[Any] = await asyncio.to_thread(lambda: [encode(model, each) for each in given])
    settings = service.settings
    if settings.pooling == "none":
        vectors = [
            await asyncio.to_thread(model.token_states, each, truncate=body.truncate)
            for each in inputs
        ]
    else:
        norm = settings.embd_normalize if body.embd_normalize is None else body.embd_normalize
        pooled = await model.aembed(
            inputs, normalize=False, pooling=settings.pooling, truncate=body.truncate
        )
        vectors = list(normalized(pooled, norm))
    token_count = sum(min(len(ids), model.info.context) for ids in inputs)
    return _Embedded(vectors=vectors, token_count=token_count)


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
    ranked = await model.arerank(body.query, texts, truncate=body.truncate)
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


def _encoded(model: Model, given: _inputs.Input, *, add_special: bool = True) -> list[int]:
    context = model.info.context
    return _inputs.encode(
        model.tokenizer, given, add_special=add_special, parse_special=False, context=context
    )


def _truncated(model: Model, given: _inputs.Input) -> list[int]:
    return _inputs.encode_truncated(model.tokenizer, given, model.info.context)


def _listing(served: Served, token_count: int) -> JsonObject:
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    return {"object": "list", "model": served.name, "usage": usage}
