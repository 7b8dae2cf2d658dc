"""The default backend: a C extension with vector kernels and its own threads."""

import importlib

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings

_FEATURES = frozenset(
    {"clamp", "exp", "experts", "joined_heads", "repeat", "sigmoid", "softplus", "state"}
    | {"attention_sinks", "latent_attention", "value_size", "window_pages"}
    | {"mapped", "q4_0_cache", "saved_pages", "shared_slots", "stages", "top_k"}
)


def _compile(plan: Plan, settings: Settings) -> Program:
    from inferloom_cpu._program import CpuProgram

    return CpuProgram(plan, settings)


def _unavailable() -> str | None:
    try:
        importlib.import_module("inferloom_cpu._native")
    except ImportError as error:
        return (
            f"Its C extension is missing ({error}). For the fast path, install a C compiler and "
            "Python's headers (on Debian: apt install gcc python3-dev), then run this in your "
            "clone of inferloom: pip install --force-reinstall --no-deps --no-cache-dir ."
        )
    return None


@hookimpl
def inferloom_backends() -> list[Backend]:
    backend = Backend(
        name="cpu",
        compile=_compile,
        unavailable=_unavailable,
        priority=50,
        expected=True,
        features=_FEATURES,
    )
    return [backend]
