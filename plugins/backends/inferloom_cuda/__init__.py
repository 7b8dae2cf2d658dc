"""The backend for NVIDIA GPUs: its own kernels, compiled and launched through CuPy."""

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings
from inferloom_cuda._availability import check_kernels, find_missing_software, find_obstacle

_FEATURES = frozenset(
    {"clamp", "exp", "experts", "joined_heads", "repeat", "sigmoid", "softplus", "state"}
    | {"attention_sinks", "latent_attention", "value_size", "window_pages"}
    | {"q4_0_cache", "saved_pages", "shared_slots", "top_k", "whole_rows"}
)


def _compile(plan: Plan, settings: Settings) -> Program:
    from inferloom_cuda._comparison import approved_modules
    from inferloom_cuda._device import device_index
    from inferloom_cuda._program import CudaProgram

    check_kernels(device_index(settings.device))
    return CudaProgram(plan, settings, approved_modules(plan, settings))


@hookimpl
def inferloom_backends() -> list[Backend]:
    backend = Backend(
        name="cuda",
        compile=_compile,
        unavailable=find_obstacle,
        priority=100,
        # With CuPy and a driver installed, `auto` should warn if the GPU goes unused.
        expected=find_missing_software() is None,
        features=_FEATURES,
    )
    return [backend]
