"""Runs the cpu backend's tests on builds other than the installed one. Needs x86-64 Debian.

    python tests/backends/cpu/other_builds.py BUILD... [-- PYTEST_ARGUMENTS]

neon        gcc for Arm, under qemu, with Debian's Arm Python (fetched once)
i8mm        the same, as a processor with the 8-bit matrix extension
no-avx      the ordinary build, under qemu as a processor without AVX
avx512      the AVX-512 kernels over SIMDe's portable intrinsics, since qemu lacks them
clang       the ordinary build by clang
sanitized   under AddressSanitizer and UBSan
fuzzed      the random tests of the file parsers and of both extensions, under those sanitizers

Packages: qemu-user gcc-aarch64-linux-gnu libsimde-dev clang
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from support.assets import cached  # noqa: E402

PACKAGE = ROOT / "plugins" / "backends" / "inferloom_cpu"
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fPIC", "-pthread", "-Wall", "-Werror"]
# Without unrolling, the compiler cannot see that a tile reads only the sums that it has set.
QUICKLY = ["-O1", "-DNO_UNROLL", "-Wno-maybe-uninitialized"]
HEADERS = [f"-I{sysconfig.get_path('include')}"]
ARITHMETIC = [HERE / f"test_cpu_{name}.py" for name in ("kernels", "recurrence", "conformance")]
RANDOM_TESTS = [
    HERE / "test_cpu_fuzz.py",
    "tests/loaders/test_mutations.py",
    *(
        f"tests/samplers/grammar/test_{name}.py"
        for name in ("fuzz", "masks", "regex", "schema_fuzz")
    ),
]
ARM_PACKAGES = ["attrs", "gguf", "hypothesis", "numpy", "pluggy", "pytest"]


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, **options)


def build(folder, compiler, flags, package=PACKAGE):
    """Put a copy of the package, with this build of its extension, in `folder`."""
    copy = shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("*.so"))
    common = [compiler, *FLAGS, "-DPy_LIMITED_API=0x030B0000", *flags]

    def compile_one(source):
        run(*common, "-c", source, "-o", source.with_suffix(".o"))
        return source.with_suffix(".o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, copy.rglob("*.c")))
    run(*common, "-shared", *objects, "-lm", "-o", copy / "_native.abi3.so")


def test(folder, arguments, *, python=(sys.executable,), paths=(), **environment):
    sources = [folder, ROOT / "core", *(ROOT / "plugins").iterdir(), *paths]
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, sources))}
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not reference and not slow"]
    run(*python, *pytest, *arguments, cwd=ROOT, env=os.environ | environment)


def fetch_arm_python(root):
    """Unpack Debian's packages through an apt state of our own, which leaves the system alone."""
    state = root.parent
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    run(*apt, "update")
    wanted = ["python3", "libpython3-dev", "libstdc++6"]
    run(*apt, "install", "--download-only", "--no-install-recommends", *wanted)
    for package in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, root)
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux{kind}_aarch64" for kind in ("2014", "_2_28")]
    target = [f"--python-version={version}", "--only-binary=:all:", f"--target={root / 'site'}"]
    run(sys.executable, "-m", "pip", "install", "--quiet", *platforms, *target, *ARM_PACKAGES)


def arm(kernels, processor, folder, arguments):
    root = cached("arm64-python", fetch_arm_python)
    (headers,) = root.glob("usr/include/python3*")
    build(folder, "aarch64-linux-gnu-gcc", [f"-I{headers}", f"-idirafter{headers.parent}"])
    installed = importlib.metadata.distribution("inferloom")
    (folder / "inferloom-0.dist-info").mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (folder / "inferloom-0.dist-info" / name).write_text(installed.read_text(name))
    python = ["qemu-aarch64", "-cpu", processor, "-L", root, root / "usr/bin/python3"]
    settings = {"INFERLOOM_EXPECTED_KERNELS": kernels, "PYTHONHOME": str(root / "usr")}
    test(folder, [*ARITHMETIC, *arguments], python=python, paths=[root / "site"], **settings)


def no_avx(folder, arguments):
    build(folder, "gcc", HEADERS)
    python = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable]
    # The caller's environment may hold NumPy's BLAS to kernels that need AVX.
    settings = {"INFERLOOM_EXPECTED_KERNELS": "generic", "OPENBLAS_CORETYPE": "Nehalem"}
    test(folder, [*ARITHMETIC, *arguments], python=python, **settings)


def avx512(folder, arguments):
    emulation = [f'-DEMULATE_AVX512="{HERE / "emulated_avx512.h"}"', *QUICKLY, "-Wno-psabi"]
    build(folder, "gcc", [*HEADERS, *emulation, "-mavx2", "-mfma", "-mf16c"])
    test(folder, [*ARITHMETIC, *arguments], INFERLOOM_EXPECTED_KERNELS="avx512")


def clang(folder, arguments):
    build(folder, "clang", HEADERS)
    test(folder, [*ARITHMETIC, *arguments])


def under_sanitizers(folder, packages, arguments, memory_options):
    checks = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    # Marking the scope of every inlined vector would make the plain C kernels crawl.
    checks.append("-fno-sanitize-address-use-after-scope")
    for package in packages:
        build(folder, "gcc", [*HEADERS, *checks, *QUICKLY, "-g1"], package)
    # The C++ runtime has to be there from the start, or the first exception in a library aborts.
    runtimes = [
        run("gcc", f"-print-file-name={name}", capture_output=True, text=True).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python leaks on purpose at exit, and allocates too often to keep much history.
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": f"detect_leaks=0:quarantine_size_mb=32:{memory_options}",
        "PYTHONMALLOC": "malloc",  # its own pools would hide overruns of small objects
    }
    # Without --capture=sys a report would die with its process.
    test(folder, ["--capture=sys", *arguments], **environment)


def sanitized(folder, arguments):
    tests = [HERE, "-k", "not until_it_is_used and not failed_mapping", *arguments]
    under_sanitizers(folder, [PACKAGE], tests, "allocator_may_return_null=1")


def fuzzed(folder, arguments):
    grammar = ROOT / "plugins" / "samplers" / "inferloom_grammar"
    # All inputs are tiny, so much memory is a fault and ends the run.
    memory = "max_allocation_size_mb=1024:hard_rss_limit_mb=4096"
    under_sanitizers(folder, [PACKAGE, grammar], [*RANDOM_TESTS, *arguments], memory)


BUILDS = {
    "neon": partial(arm, "neon", "neoverse-n1"),
    "i8mm": partial(arm, "i8mm", "max,sve=off,pauth=off"),
    "no-avx": no_avx,
    "avx512": avx512,
    "clang": clang,
    "sanitized": sanitized,
    "fuzzed": fuzzed,
}


def main(words):
    split = words.index("--") if "--" in words else len(words)
    names, arguments = words[:split], words[split + 1 :]
    if not names or set(names) - set(BUILDS):
        sys.exit(__doc__)
    for name in names:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            BUILDS[name](Path(folder), arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
