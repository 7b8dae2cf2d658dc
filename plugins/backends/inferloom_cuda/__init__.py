"""The backend for NVIDIA GPUs: its own kernels, compiled and launched through CuPy."""

from inferloom import hookimpl
from inferloom.backend import Backend, Plan, Program, Settings


def _compile(plan: Plan, settings: Settings) -> Program:
    from inferloom_cuda._program import CudaProgram

    return CudaProgram(plan, settings)


def _unavailable() -> str | None:
    from inferloom_cuda._availability import find_obstacle

    return find_obstacle(_compile)


@hookimpl
def inferloom_backends() -> list[Backend]:
    return [Backend(name="cuda", compile=_compile, unavailable=_unavailable, priority=100)]
