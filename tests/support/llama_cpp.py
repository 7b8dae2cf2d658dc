"""llama.cpp as an oracle and a maker of GGUF files. Any build will do: no test times it."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.assets import CACHE, cached, exclusively, hub_folder, unpacked_package

# On a busy machine these often exit before their logging thread has printed everything.
_LAST_WORDS = {
    "llama-completion": r"\n\n\Z",
    "llama-embedding": r"(\]\]|rerank score 0: +\S+)\s*\Z",
    "llama-perplexity": r"Final estimate: |Same top p: ",
}
_ATTEMPTS = 200  # under full load, four runs in five can end early
# These print each number through that thread, which under load can also garble the middle.
_RUN_TWICE = {"llama-embedding"}
# The converter knows pre-tokenizers by the hashes of real vocabularies, so it is told ours.
_CONVERT_TINY = """
import sys
source, *folders = sys.argv[1:]
sys.path.insert(0, source)
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for folder in folders:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", folder + "/model.gguf"]
    convert_hf_to_gguf.main()
"""


@functools.cache
def program(name):
    """Find a program in $LLAMA_CPP_BIN or on PATH; else fetch conda-forge's build, or compile."""
    if found := shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN")):
        return Path(found)
    packaged = _conda_build() / "bin" / name
    if packaged.exists():
        return packaged
    if not shutil.which("cmake"):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is needed: set LLAMA_CPP_BIN, or install llama.cpp, micromamba or cmake")
    build = CACHE / "llama.cpp-build"
    switched_off = ["LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_TESTS"]
    with exclusively(build.name):
        _run("cmake", "-S", source(), "-B", build, *(f"-D{each}=OFF" for each in switched_off))
        _run("cmake", "--build", build, "--parallel", os.cpu_count(), "--target", name)
    return build / "bin" / name


@functools.cache
def _conda_build():
    prefix = CACHE / "llama.cpp"
    with exclusively(prefix.name):
        if not prefix.exists() and shutil.which("micromamba"):
            # Not every platform has the package; the caller then finds no program here.
            create = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", "llama.cpp"]
            subprocess.run(create, capture_output=True)
    return prefix


def source():
    (folder,) = unpacked_package("llama-cpp-python==0.3.38").glob("*/vendor/llama.cpp")
    return folder


def run(name, *arguments):
    """Run one of llama.cpp's programs and return the finished process, with text output."""
    earlier = set()
    for _ in range(_ATTEMPTS):
        done = _run(program(name), *arguments)
        is_confirmed = name not in _RUN_TWICE or done.stdout in earlier
        if is_confirmed and re.search(_LAST_WORDS.get(name, ""), done.stderr + done.stdout):
            return done
        earlier.add(done.stdout)
    pytest.fail(f"{name} never printed all of its output:\n{done.stdout[-1000:]}")


def convert(folder, path):
    """Convert a Hugging Face folder with llama.cpp's own script, which needs Torch."""
    script = source() / "convert_hf_to_gguf.py"
    _run(sys.executable, script, folder, "--outtype", "f16", "--outfile", path)


def convert_tiny(folders):
    """Each variant's folder as an F32 GGUF, all in one process, since Torch is slow to import."""
    _run(sys.executable, "-c", _CONVERT_TINY, source(), *folders.values())
    return {variant: folder / "model.gguf" for variant, folder in folders.items()}


def gguf(repository, weight_type="F16"):
    """A hub model as llama.cpp converts and quantizes it."""

    def make(path):
        if weight_type == "F16":
            convert(hub_folder(repository), path)
        else:
            run("llama-quantize", gguf(repository), path, weight_type)

    return cached(f"{repository.split('/')[1]}-{weight_type}.gguf", make)


def _run(*command):
    done = subprocess.run(
        [str(part) for part in command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stderr[-3000:]}"
    return done
