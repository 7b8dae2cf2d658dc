"""Every kernel compiles with NVRTC, which needs no GPU."""

import contextlib
import importlib.resources
import re

import pytest

from inferloom import Attention

ARCHITECTURES = ("75", "80", "90")


def every_module():
    from inferloom_cuda._attention import LARGEST_HEAD, STORE_KERNELS, attention_kernels
    from inferloom_cuda._experts import ROUTING_KERNELS
    from inferloom_cuda._formats import KNOWN_TYPES, matrix_kernels
    from inferloom_cuda._readout import READOUT_KERNELS
    from inferloom_cuda._recurrence import CONVOLUTION_KERNELS, LARGEST_KEY, scan_kernels
    from inferloom_cuda._sources import ROW_KERNELS

    # The largest head of each tiling needs the most shared memory and registers.
    heads = [Attention(heads=1, kv_heads=1, head_size=n) for n in (7, 128, 256, LARGEST_HEAD)]
    heads.append(Attention(heads=1, kv_heads=1, head_size=576, value_size=512, is_latent=True))
    return [
        *(ROW_KERNELS, ROUTING_KERNELS, STORE_KERNELS, CONVOLUTION_KERNELS, READOUT_KERNELS),
        *map(attention_kernels, heads),
        *map(scan_kernels, (20, 128, LARGEST_KEY)),
        *map(matrix_kernels, KNOWN_TYPES),
    ]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_warnings_or_spills(architecture):
    """The weight types take most of the time, so the architectures share them out."""
    modules = every_module()
    formats = [module for module in modules if "FORMAT" in dict(module.macros)]
    own = formats[ARCHITECTURES.index(architecture) :: len(ARCHITECTURES)]
    assert_compile([module for module in modules if module not in formats] + own, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "86", "89", "120"])
def test_every_weight_type_compiles_for_every_architecture(architecture):
    assert_compile(every_module(), architecture)


def assert_compile(modules, architecture):
    from cupy.cuda import nvrtc

    from inferloom_cuda._sources import COMPILER_OPTIONS, source_of

    # CuPy's own wrapper asks the driver for a device first. These are the options that it adds.
    options = [*COMPILER_OPTIONS, "-ftz=true", "--device-as-default-execution-space"]
    options += [f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    for module in modules:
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
