"""The backend that runs on any of Torch's devices."""

import importlib.util

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings
from inferloom.errors import install_hint

_FEATURES = frozenset(
    {
        *("attention_sinks", "clamp", "exp", "experts", "latent_attention", "repeat"),
        *("saved_pages", "shared_slots", "sigmoid", "softplus", "state", "value_size"),
        *("joined_heads", "window_pages"),
    }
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
