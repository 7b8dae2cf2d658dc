"""Every kernel compiles with NVRTC, which needs no GPU."""

import contextlib
import importlib.resources
import re

import pytest

ARCHITECTURES = ("75", "80", "90")


def every_module():
    from inferloom_cuda._attention import LARGEST_HEAD, attention_kernels
    from inferloom_cuda._experts import ROUTING_KERNELS
    from inferloom_cuda._formats import KNOWN_TYPES, matrix_kernels
    from inferloom_cuda._sources import ROW_KERNELS

    # Heads of 128 and of 256 need the most shared memory of their two tilings.
    attention = map(attention_kernels, (7, 128, LARGEST_HEAD))
    return [ROW_KERNELS, ROUTING_KERNELS, *attention, *map(matrix_kernels, KNOWN_TYPES)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_warnings_or_spills(architecture):
    from cupy.cuda import nvrtc

    from inferloom_cuda._sources import COMPILER_OPTIONS, source_of

    # CuPy's own wrapper asks the driver for a device first. It adds -ftz.
    options = [*COMPILER_OPTIONS, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    for module in every_module():
        program = nvrtc.createProgram(source_of(module), module.file, (), ())
        with contextlib.suppress(nvrtc.NVRTCError):
            nvrtc.compileProgram(program, options)
        report = nvrtc.getProgramLog(program)
        assert "error" not in report and nvrtc.getCUBIN(program), report
        nvrtc.destroyProgram(program)
        assert f"for 'sm_{architecture}'" in report, module
        assert "warning" not in report, report
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report


def test_those_modules_hold_every_file_of_kernels():
    from inferloom_cuda._sources import source_of

    compiled = "".join(map(source_of, every_module()))
    for file in (importlib.resources.files("inferloom_cuda") / "kernels").iterdir():
        assert file.read_text().partition("\n")[0] in compiled, file.name
