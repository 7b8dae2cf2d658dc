"""A digest of all that decides the bits of a program's pages, besides their tokens."""

import hashlib
import inspect
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType

import attrs
import numpy as np

from inferloom._checkpoint.fingerprint import code_digest, fingerprint, source_files
from inferloom._graph.builder import Value
from inferloom._graph.planning import DECODER
from inferloom.backend import Plan, Program, Settings
from inferloom.tensor import Tensor

_CODE_SUFFIXES = {".py", ".so", ".pyd", ".cu", ".cuh"}


class Unidentifiable(Exception):
    """What is in memory may differ from the files that it came from."""


def program_identity(backend: str, program: Program, plan: Plan, settings: Settings) -> bytes:
    from importlib import metadata

    describer = _Describer()
    decoder = describer.describe(plan.routines[DECODER])
    tensors = list(describer.tensors)
    sources = source_files(tensors)
    if changed := [source.path for source in sources if not source.is_unchanged()]:
        raise Unidentifiable(f"{changed[0]} has changed just now")
    parts = (
        (metadata.version("inferloom"), np.__version__, platform.machine()),
        (backend, _code_of_package(program), program.page_format, program.page_size),
        (settings.key_type, settings.value_type, plan.slots, plan.states, decoder),
        (sorted(os.path.realpath(source.path) for source in sources), fingerprint(tensors)),
        describer.describe([tensor.type for tensor in tensors]),
    )
    return hashlib.sha256(ascii(parts).encode()).digest()


class _Describer:
    """Spells out ops, their constants and how they are wired. Tensors are only numbered."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, int] = {}
        self._values: dict[Value, int] = {}
        self._functions: dict[FunctionType, int] = {}

    def describe(self, item: object) -> object:
        match item:
            case Tensor():
                return "tensor", self.tensors.setdefault(item, len(self.tensors))
            case Value():
                return self._values.setdefault(item, len(self._values)), item.width
            case np.ndarray():
                return str(item.dtype), item.shape, hashlib.sha256(item.tobytes()).hexdigest()
            case list() | tuple():
                return [self.describe(each) for each in item]
            case Mapping():
                return self.describe(list(item.items()))
            case FunctionType():
                return self._describe_function(item)
        if attrs.has(kind := type(item)):
            return kind.__name__, [self.describe(getattr(item, f.name)) for f in attrs.fields(kind)]
        return ascii(item)

    def _describe_function(self, function: FunctionType) -> object:
        if function in self._functions:
            return "function", self._functions[function]
        self._functions[function] = len(self._functions)
        code = function.__code__
        captured = inspect.getclosurevars(function).nonlocals, function.__defaults__
        return _code_of_file(code.co_filename), code.co_firstlineno, self.describe(captured)


def _code_of_package(program: Program) -> list[str]:
    """Any change to a backend may change its bits or its layout, and nobody has to declare it."""
    path = Path(inspect.getfile(type(program).run))
    files = path.parent.rglob("*") if path.with_name("__init__.py").exists() else [path]
    return [_code_of_file(str(file)) for file in sorted(files) if file.suffix in _CODE_SUFFIXES]


def _code_of_file(filename: str) -> str:
    if (digest := code_digest(filename)) is None:
        raise Unidentifiable(f"the code in {filename} cannot be read, or has changed while it ran")
    return digest
