"""The readable reference backend, which runs wherever NumPy does."""

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings

_FEATURES = frozenset(
    {
        *("attention_sinks", "clamp", "exp", "experts", "latent_attention", "mapped", "repeat"),
        *("saved_pages", "shared_slots", "sigmoid", "softplus", "stages", "state", "value_size"),
        *("joined_heads", "window_pages"),
    }
)


def _compile(plan: Plan, settings: Settings) -> Program:
    from inferloom_numpy._program import NumpyProgram

    return NumpyProgram(plan, settings)


@hookimpl
def inferloom_backends() -> list[Backend]:
    return [Backend(name="numpy", compile=_compile, priority=0, features=_FEATURES)]
