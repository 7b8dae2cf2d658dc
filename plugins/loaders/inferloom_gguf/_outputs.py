"""The files that `convert` writes, and the checks that keep it from replacing the wrong ones."""

from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from inferloom import Checkpoint
from inferloom.errors import InvalidInput
from inferloom_files import existing_path
from inferloom_gguf._loader import files_of, has_magic


def check_outputs(sources: Iterable[str], model: Path, imatrix: Path | None) -> None:
    for source in sources:
        _check_output(source, model)
        if imatrix is not None:
            _check_output(source, imatrix)
    if imatrix is not None and imatrix.resolve() == model.resolve():
        raise InvalidInput("The importance matrix needs another name than the model.")


def adapter_paths(checkpoint: Checkpoint, source: str, output: Path) -> dict[Path, Checkpoint]:
    """A GGUF holds no adapters, so those that come with the model get files beside it."""
    paths = {
        output.with_name(f"{output.stem}-lora-{quote(name, safe='')}.gguf"): adapter
        for name, adapter in checkpoint.adapters.items()
    }
    for path in paths:
        _check_output(source, path)
    return paths


def _check_output(source: str, output: Path) -> None:
    if existing_path(str(output)) is None:
        if existing_path(str(output.parent)) is None:
            raise InvalidInput(f"Cannot write {output}: the folder {output.parent} does not exist.")
        return
    if not output.is_file():
        raise InvalidInput(f"{output} is not a file. Give the name of the GGUF file to write.")
    path = existing_path(source)
    if path and any(file.exists() and output.samefile(file) for file in files_of(path)):
        raise InvalidInput(f"{output} is the source itself. Give the new file another name.")
    # This also protects the source folder's files, and guards against swapped arguments.
    if output.stat().st_size and not has_magic(output):
        raise InvalidInput(
            f"{output} exists and is not a GGUF file, so it is left alone. Give another name."
        )
