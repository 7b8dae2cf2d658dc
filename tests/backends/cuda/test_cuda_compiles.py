"""Every kernel compiles with NVRTC, which needs no GPU."""

import contextlib
import importlib.resources
import re

import pytest

from inferloom import Attention

ARCHITECTURES = ("75", "80", "90")


def every_module():
    from inferloom_cuda import _attention, _formats
    from inferloom_cuda._cublas import CUBLAS_KERNELS
    from inferloom_cuda._experts import ROUTING_KERNELS
    from inferloom_cuda._readout import READOUT_KERNELS, TOP_K_KERNELS
    from inferloom_cuda._recurrence import CONVOLUTION_KERNELS, LARGEST_KEY, scan_kernels
    from inferloom_cuda._sources import ROW_KERNELS

    def head(size, **more):
        return Attention(heads=1, kv_heads=1, head_size=size, **more)

    # The largest head of each tiling needs the most shared memory and registers.
    heads = [
        *map(head, (7, 128, 256, _attention.LARGEST_HEAD)),
        head(576, value_size=512, is_latent=True),
    ]
    caches = [(7, "f16"), (64, "f16"), (128, "f16"), (128, "q4_0"), (256, "f16"), (256, "q8_0")]
    return [
        *(ROW_KERNELS, ROUTING_KERNELS, _attention.STORE_KERNELS, CONVOLUTION_KERNELS),
        *(READOUT_KERNELS, TOP_K_KERNELS, CUBLAS_KERNELS),
        *map(_attention.plain_attention_kernels, heads),
        *(_attention.tensor_attention_kernels(head(size), kind, kind) for size, kind in caches),
        *map(scan_kernels, (20, 128, LARGEST_KEY)),
        *map(_formats.plain_kernels, _formats.KNOWN_TYPES),
        *map(_formats.vector_kernels, filter(_formats.is_block_type, _formats.KNOWN_TYPES)),
        *(_formats.tensor_kernels(name) for name in _formats.KNOWN_TYPES if name != "F32"),
    ]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_warnings_or_spills(architecture):
    """Each module is compiled for one of the architectures here, and for all in the slow tests."""
    own = every_module()[ARCHITECTURES.index(architecture) :: len(ARCHITECTURES)]
    assert_compile(own, architecture)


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
