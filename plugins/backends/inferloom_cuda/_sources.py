"""The text of the kernels, as it is handed to the compiler."""

import functools
import importlib.resources
import re
from typing import NamedTuple

COMPILER_OPTIONS = ("--std=c++17",)

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Module(NamedTuple):
    """A file of kernels, and the macros that specialise it."""

    file: str
    macros: tuple[tuple[str, str | int], ...] = ()
    header: str | None = None
    """A file to include before it."""


ROW_KERNELS = Module("rows.cu")


@functools.cache
def source_of(module: Module) -> str:
    """Includes are inlined, each once, since CuPy's kernel cache would miss a change in them."""
    included: set[str] = set()

    def expanded(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = (importlib.resources.files(__package__) / "kernels" / name).read_text("utf-8")
        return _INCLUDE.sub(lambda match: expanded(match[1]), text)

    macros = "".join(f"#define {name} {value}\n" for name, value in module.macros)
    return macros + "".join(map(expanded, filter(None, (module.header, module.file))))
