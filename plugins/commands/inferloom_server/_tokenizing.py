"""llama-server's `/tokenize` and `/detokenize`."""

from typing import Any

from fastapi import APIRouter, Response

from inferloom import Tokenizer
from inferloom_openai import piece
from inferloom_server import _inputs
from inferloom_server._bodies import DetokenizeBody, JsonObject, TokenizeBody
from inferloom_server._json import respond_off_the_loop
from inferloom_server._reading import JsonRoute
from inferloom_server._service import TheService

router = APIRouter(route_class=JsonRoute)


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: TheService) -> Response:
    service.report_unknown(body.others)
    tokenizer = service.pick(body.model).model.tokenizer
    return await respond_off_the_loop(lambda: {"tokens": _tokenized(tokenizer, body)})


def _tokenized(tokenizer: Tokenizer, body: TokenizeBody) -> list[Any]:
    ids = _inputs.encode(
        tokenizer, body.content, add_special=body.add_special, parse_special=body.parse_special
    )
    shown = {token: _with_piece(tokenizer, tokenizer.check_token(token)) for token in set(ids)}
    return [shown[token] for token in ids] if body.with_pieces else ids


def _with_piece(tokenizer: Tokenizer, token: int) -> JsonObject:
    data = piece(tokenizer, token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: TheService) -> Response:
    service.report_unknown(body.others)
    tokenizer = service.pick(body.model).model.tokenizer
    return await respond_off_the_loop(
        lambda: {"content": tokenizer.decode(body.tokens, show_special=True)}
    )
