"""Makes the file of a calibrated candidate, which a worker then loads like any other."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from inferloom.registry import discover
from inferloom_calibration import Calibration, calibrated
from inferloom_gguf import save_model
from inferloom_perplexity._candidates import Variant
from inferloom_perplexity._identity import open_weights

# Options of `load` that the file already reflects.
_APPLIED_OPTIONS = ("quantize", "revision", "overrides")


@contextlib.contextmanager
def as_loadable(
    variant: Variant, folder: Path | None, weights_hash: Callable[[Variant], str]
) -> Iterator[Variant]:
    """A calibrated variant as a file, which stays if there is a `folder`. Any other as it is."""
    if (calibration := variant.calibration) is None:
        yield variant
        return
    with contextlib.ExitStack() as stack:
        if folder is None:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "calibrated.gguf")
        else:
            path = folder / _file_name(weights_hash(variant), variant.name, calibration)
        if not path.exists():
            _write(variant, calibration, path)
        given = variant.load_options.items()
        options = {key: value for key, value in given if key not in _APPLIED_OPTIONS}
        yield attrs.evolve(variant, source=str(path), load_options=options, calibration=None)


def _file_name(weights_hash: str, variant_name: str, calibration: Calibration) -> str:
    """A resumed comparison finds the file by this name, so the recipe must not change."""
    digest = hashlib.sha256(f"{weights_hash} {variant_name}".encode())
    for path in filter(None, (calibration.text, calibration.importance)):
        with path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return f"calibrated-{digest.hexdigest()[:16]}.gguf"


def _write(variant: Variant, calibration: Calibration, path: Path) -> None:
    options = variant.load_options
    source, registry = open_weights(variant.source, options), discover(options.get("plugins", ()))
    threads = options.get("threads") or os.cpu_count() or 1
    progress = options.get("progress") or (lambda task, done, total: None)
    work = path.with_suffix(".calibration")
    with calibrated(
        source, calibration, registry, folder=work, threads=threads, progress=progress
    ) as result:
        save_model(result.checkpoint, path, registry, threads=threads, progress=progress)
