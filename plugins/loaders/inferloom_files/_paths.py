"""From the name that a user gave to the files that it stands for."""

import re
from pathlib import Path


def existing_path(source: str) -> Path | None:
    """The file or folder that a source names, if there is one."""
    try:
        path = Path(source).expanduser()
        return path if source and path.exists() else None
    except (OSError, RuntimeError):  # a name that is too long, or the home of an unknown user
        return None


def part_names(name: str) -> list[str]:
    """The names of all parts, given one like `model-00002-of-00003.gguf`; else just that name."""
    part = re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.\w+)", name)
    if part is None:
        return [name]
    stem, count, suffix = part.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
