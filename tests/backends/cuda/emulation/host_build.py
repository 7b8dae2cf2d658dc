"""Compiles CUDA source for the emulated machine with g++, and keeps the result by its hash."""

import ctypes
import functools
import hashlib
import platform
import re
import subprocess
from pathlib import Path

from support import assets

HERE = Path(__file__).parent
_COMMON = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE"]
_HOOKS = [
    "-fsanitize=thread,alignment,bounds",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
]
_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\((.+?)\)\s+(\w+)\(')


class Kernel(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("types", ctypes.c_char_p),
        ("sizes", ctypes.POINTER(ctypes.c_int)),
        ("max_threads", ctypes.c_long),
        ("shared_start", ctypes.c_size_t),
        ("shared_stop", ctypes.c_size_t),
    )


@functools.cache
def machine():
    source = (HERE / "machine.cpp").read_text()
    library = _library(
        source, lambda: source, ["-O3", "-fno-semantic-interposition", "-fcf-protection=none"], []
    )
    address, size, count = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_uint
    for name, result, parameters in (
        ("launch", ctypes.c_char_p, [ctypes.POINTER(Kernel), ctypes.c_char_p, *[count] * 4]),
        ("allocate", address, [size]),
        ("release", None, [address, size]),
        ("is_allocated", ctypes.c_bool, [address, size]),
        ("count_reads", None, [ctypes.c_bool]),
        ("take_bytes_read", size, [address, size]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def find_kernel(source, name):
    return Kernel.in_dll(_module(source), f"about_{name}")


@functools.cache
def _module(source):
    def described():
        kernels = _KERNEL.findall(_compiler("-E", "-P", "-xc++", "-", source=source))
        descriptions = "".join(f"DESCRIBE({name}, {bound})\n" for bound, name in kernels)
        return f'#include "cuda.hpp"\n{source}\n{descriptions}'

    return _library(source, described, ["-O1", "-fno-gnu-unique", *_HOOKS], [machine()._name])


def _library(source, whole_source, flags, needed):
    def build(path):
        compiled = path.with_suffix(".o")
        _compiler(
            *_COMMON,
            *flags,
            f"-I{HERE}",
            "-c",
            f"-o{compiled}",
            "-xc++",
            "-",
            source=whole_source(),
        )
        # Linking apart keeps the sanitizers' own libraries out.
        _compiler("-shared", "-Wl,-Bsymbolic,--no-undefined", compiled, *needed, "-o", path)

    files = [path.read_text() for path in (*sorted(HERE.glob("*.hpp")), Path(__file__))]
    digest = hashlib.sha256(repr((source, files, needed, platform.machine())).encode()).hexdigest()
    # PyDLL keeps the GIL, which serves as the machine's lock.
    return ctypes.PyDLL(str(assets.cached(f"cuda-emulation-{digest[:24]}.so", build)))


def _compiler(*arguments, source=""):
    done = subprocess.run(["g++", *arguments], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
