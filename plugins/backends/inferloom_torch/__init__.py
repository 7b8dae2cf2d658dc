"""The backend that runs on any of Torch's devices."""

import importlib.util

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings
from inferloom.errors import install_hint

_FEATURES = frozenset(
    {"clamp", "exp", "experts", "joined_heads", "repeat", "sigmoid", "softplus", "state"}
    | {"attention_sinks", "latent_attention", "value_size", "window_pages"}
    | {"q4_0_cache", "saved_pages", "shared_slots", "top_k", "whole_rows"}
)


def _compile(plan: Plan, settings: Settings) -> Program:
    from inferloom_torch._program import TorchProgram

    return TorchProgram(plan, settings)


def _unavailable() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return f"Torch is not installed. {install_hint('torch')}"
    return None


@hookimpl
def inferloom_backends() -> list[Backend]:
    return [Backend(name="torch", compile=_compile, unavailable=_unavailable, features=_FEATURES)]
