"""Every failure as a status and a body in OpenAI's shape, or in Anthropic's."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from inferloom import errors
from inferloom_server._json import JsonResponse

RETRY_SECONDS = 1

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}

# Options of `load` that the library's messages advise. No request can set them, but a flag can.
_FLAGS = {
    " chat_template=": " the server's --chat-template-file",
    " cache_type_k=": " --cache-type-k ",
    " cache_type_v=": " --cache-type-v ",
}

_log = logging.getLogger("inferloom.server")


class Refusal(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ):
        if status in (429, 503):
            headers = {"Retry-After": str(RETRY_SECONDS)}
        super().__init__(status, message.encode(errors="backslashreplace").decode(), headers)
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        error = self.body()["error"]
        error["type"] = _ANTHROPIC_TYPES.get(self.status_code, error["type"])
        if self.code == "context_length_exceeded":  # on these words its agents shorten the chat
            error["message"] = f"prompt is too long: {self.detail}"
        return {"type": "error", "error": error}

    def response(self, path: str) -> JsonResponse:
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        return JsonResponse(body, self.status_code, self.headers)


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, f"{error.detail}.", headers=error.headers)
        case RequestValidationError():
            return _invalid_field(error)
        case errors.ContextOverflow():
            return Refusal(400, str(error), code="context_length_exceeded")
        case errors.ModelClosed():
            return Refusal(503, str(error))
        case errors.BackendError() | errors.PluginError() | errors.ModelFileError():
            _log.error("A request failed: %s", message := _with_flags(error))
            return Refusal(500, message)
        case errors.InferloomError():
            return Refusal(400, _with_flags(error))
    _log.error("A request met a fault in the server.", exc_info=error)
    return Refusal(500, "The server met a fault of its own; its log has the details.")


def _with_flags(error: Exception) -> str:
    message = str(error)
    for option, flag in _FLAGS.items():
        message = message.replace(option, flag)
    return message


def _invalid_field(error: RequestValidationError) -> Refusal:
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"][1:]))[:200]
    if not field:
        return Refusal(400, "The body must be a JSON object.")
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return Refusal(400, f"{field}: {reason}.", param=field)
