"""The device that a program runs on, and what surrounds all its work there."""

import contextlib
from collections.abc import Iterator

import torch

from inferloom.errors import BackendError


def open_device(name: str | None) -> torch.device:
    try:
        probe = torch.zeros(1, device=name or "cpu")
        probe.cpu()
    except Exception as error:  # what Torch raises differs from one kind of device to the next
        reason = str(error).partition("\n")[0]
        raise BackendError(
            f"Torch cannot use the device {name!r}: {reason:.300} "
            "Name one that this build of Torch has, such as 'cpu', 'cuda:0' or 'mps'."
        ) from None
    return probe.device


def free_bytes(device: torch.device) -> int | None:
    """What is free on the device, or held unused by Torch's allocator."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


@contextlib.contextmanager
def running(device: torch.device, threads: int | None, activity: str) -> Iterator[None]:
    # Torch's thread count belongs to the whole process, so we set it only while we compute.
    theirs = torch.get_num_threads()
    ours = threads or theirs
    try:
        if ours != theirs:
            torch.set_num_threads(ours)
        with torch.inference_mode():
            yield
    except RuntimeError as error:
        # Only CUDA and XPU have an exception of their own for this.
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        raise BackendError(
            f"{device} ran out of memory while {activity}. Quantize the model, or lower "
            f"cache_tokens or step_tokens. Torch says: {error}"
        ) from None
    finally:
        if ours != theirs:
            torch.set_num_threads(theirs)
