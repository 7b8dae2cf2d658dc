"""What a candidate's weights are: a calibrated file that has to be made, and each tensor's type."""

import collections
import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from inferloom.errors import InvalidInput
from inferloom.registry import discover
from inferloom.tensor import F32
from inferloom_calibration import calibrated
from inferloom_gguf import save_model
from inferloom_perplexity._candidates import Variant
from inferloom_perplexity._identity import open_weights

_OF_THE_SOURCE = ("quantize", "revision", "overrides")


@contextlib.contextmanager
def as_loadable(variant: Variant, folder: Path | None) -> Iterator[Variant]:
    """A calibrated variant as a file, which stays if there is a `folder`. Any other as it is."""
    if (asked := variant.calibration) is None:
        yield variant
        return
    options = variant.load_options
    source, registry = open_weights(variant.source, options), discover(options.get("plugins", ()))
    with (
        tempfile.TemporaryDirectory() if folder is None else contextlib.nullcontext(folder) as kept
    ):
        digest = hashlib.sha256(f"{source.weights_hash()} {variant.name}".encode())
        for given in filter(None, (asked.text, asked.importance)):
            with given.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        path = Path(kept, f"calibrated-{digest.hexdigest()[:16]}.gguf")
        if not path.exists():
            threads = options.get("threads") or os.cpu_count() or 1
            progress = options.get("progress") or (lambda task, done, total: None)
            work = path.with_suffix(".calibration")
            with calibrated(
                source, asked, registry, folder=work, threads=threads, progress=progress
            ) as result:
                save_model(result.checkpoint, path, registry, threads=threads, progress=progress)
        own = {key: value for key, value in options.items() if key not in _OF_THE_SOURCE}
        yield attrs.evolve(variant, source=str(path), load_options=own, calibration=None)


def tensor_types(variant: Variant) -> dict[str, int]:
    """How many tensors have each type, the commonest first."""
    checkpoint = open_weights(variant.source, variant.load_options)
    if quantize := variant.load_options.get("quantize"):
        recipes = discover(variant.load_options.get("plugins", ())).quantizations
        # As floats, so that the recipe does not warn again of a source that is quantized already.
        floats = {
            name: tensor.converted(F32)
            for name, tensor in checkpoint.tensors.items()
            if tensor.type.block_size > 1
        }
        checkpoint = recipes.require(quantize, InvalidInput).apply(checkpoint.with_tensors(floats))
    counts = collections.Counter(tensor.type.name for tensor in checkpoint.tensors.values())
    return dict(counts.most_common())
