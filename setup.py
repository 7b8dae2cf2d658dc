"""Builds each plugin's `csrc` folder into its `_native` module. The rest is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No contraction and no fast-math: results must not depend on how the compiler groups operations.
GCC_FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
MSVC_FLAGS = ["/O2", "/std:c11", "/fp:precise", "/experimental:c11atomics"]


class BuildExtensions(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = MSVC_FLAGS
        else:
            extension.extra_compile_args = GCC_FLAGS
            extension.extra_link_args = ["-pthread", "-lm"]
        super().build_extension(extension)


def native_module(folder: Path) -> Extension:
    return Extension(
        f"{folder.parent.name}._native",
        sources=sorted(path.as_posix() for path in folder.rglob("*.c")),
        depends=sorted(path.as_posix() for path in folder.rglob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,  # without a compiler the install succeeds and runs on NumPy
    )


setup(
    ext_modules=[native_module(folder) for folder in sorted(Path("plugins").glob("*/*/csrc"))],
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
