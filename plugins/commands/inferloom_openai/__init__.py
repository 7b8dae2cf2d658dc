"""Requests and answers in OpenAI's shapes, for the server and for `inferloom_llama_cpp`."""

from inferloom_openai._requests import prepare_to_fit, response_schema
from inferloom_openai._responder import Responder, timings
from inferloom_openai._tokens import logprob_entries, piece, spelled

__all__ = [
    "Responder",
    "logprob_entries",
    "piece",
    "prepare_to_fit",
    "response_schema",
    "spelled",
    "timings",
]
