"""What the server says of itself: health, models, properties and metrics."""

import importlib.metadata

import prometheus_client
from fastapi import APIRouter, Response

from inferloom_server._bodies import JsonObject
from inferloom_server._json import JsonResponse
from inferloom_server._options import settings_in_force
from inferloom_server._service import Served, TheService

HEALTH_PATHS = ("/health", "/v1/health")
VERSION = importlib.metadata.version("inferloom")

router = APIRouter()


@router.get(HEALTH_PATHS[0])
@router.get(HEALTH_PATHS[1], include_in_schema=False)
async def health(service: TheService) -> Response:
    service.check_health()
    return JsonResponse({"status": "ok"})


@router.get("/v1/models")
@router.get("/models", include_in_schema=False)
async def models(service: TheService) -> Response:
    service.check_loaded()
    return JsonResponse({"object": "list", "data": list(map(_described, service.served))})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: TheService) -> Response:
    return JsonResponse(_described(service.pick(name)))


def _described(served: Served) -> JsonObject:
    info = served.model.info
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "inferloom",
        **({} if served.adapter is None else {"parent": info.source}),
        "meta": {
            "n_vocab": info.vocabulary_size,
            "n_ctx": info.context,
            "n_embd": info.embedding_width,
            "n_params": info.parameters,
            "size": info.weight_bytes,
            "architecture": info.architecture,
            "backend": info.backend,
            "jobs": info.jobs,
            "is_encoder_decoder": info.is_encoder_decoder,
            "has_chat_template": served.model.chat_template is not None,
        },
    }


@router.get("/props")
async def props(service: TheService, model: str | None = None) -> Response:
    served = service.pick(model)
    info, template = served.model.info, served.model.chat_template
    named_tokens = served.model.tokenizer.named_tokens
    return JsonResponse(
        {
            "default_generation_settings": {
                "n_ctx": info.context,
                "params": settings_in_force(served.model, service.settings.defaults),
            },
            "total_slots": info.parallel,
            "model_alias": served.name,
            "model_path": info.source,
            "chat_template": "" if template is None else template.source,
            "bos_token": named_tokens.get("bos_token", ""),
            "eos_token": named_tokens.get("eos_token", ""),
            "build_info": f"inferloom {VERSION}",
        }
    )


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    return Response(service.metrics.text(), media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
