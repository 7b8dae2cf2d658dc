"""The readable reference backend, which runs wherever NumPy does."""

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings

_FEATURES = frozenset(
    {"clamp", "exp", "experts", "joined_heads", "repeat", "sigmoid", "softplus", "state"}
    | {"attention_sinks", "latent_attention", "value_size", "window_pages"}
    | {"mapped", "q4_0_cache", "saved_pages", "shared_slots", "stages", "top_k", "whole_rows"}
)


def _compile(plan: Plan, settings: Settings) -> Program:
    from inferloom_numpy._program import NumpyProgram

    return NumpyProgram(plan, settings)


@hookimpl
def inferloom_backends() -> list[Backend]:
    return [Backend(name="numpy", compile=_compile, priority=0, features=_FEATURES)]
