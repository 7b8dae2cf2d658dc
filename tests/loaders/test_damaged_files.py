"""Each damaged file gets one clear message from the command, in a process with little memory."""

import os
import re
import struct
import subprocess
import sys

import pytest

from support.gguf_files import (
    LFS_POINTER,
    folder_files,
    llama_arrays,
    patched,
    safetensors_bytes,
    write_folder,
    write_gguf_parts,
)
from support.tiny_models import tiny_llama, write_gguf

CAPPED = (
    "import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)); "
    "runpy.run_module('inferloom', run_name='__main__')"
)


def complaint(source):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "generate", "-m", source, "-p", "Hi", "-n", "1", "-t", "1"],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each of its threads reserves memory
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:10], "incomplete: it has 10 bytes, but needs at least 16 "),
        (lambda data: data[:1500], "incomplete: it has 1,500 bytes.*'tokenizer.ggml.tokens'"),
        (lambda data: data[:-999], "incomplete: it has {cut:,} bytes, but needs at least {size:,}"),
        (
            lambda data: patched(data, "output.weight", 4, "<qq", 16, 0),
            r"'output.weight' has the impossible shape \[16, 0\]",
        ),
        (
            lambda data: patched(data, "general.architecture", 4, "<Q", 2**60),
            f"string length of 'general.architecture' is {2**60:,}",
        ),
        (lambda data: patched(data, "llama.block_count", 4, "<I", 0), "'llama.block_count' is 0"),
        (lambda data: patched(data, "llama.block_count", 4, "<I", 2**32 - 1), "blk.2.attn_norm"),
        (lambda data: LFS_POINTER.encode(), "pointer, not the file itself.*git lfs pull"),
    ],
)
def test_a_damaged_gguf(tmp_path, damage, message):
    path = write_gguf(tiny_llama(vocabulary=True), tmp_path / "model.gguf")
    size = path.stat().st_size
    path.write_bytes(damage(path.read_bytes()))

    assert re.search(message.format(size=size, cut=size - 999), complaint(path))


def test_a_missing_part(tmp_path):
    parts = write_gguf_parts(tiny_llama(), tmp_path / "tiny.gguf", tensors_per_part=8)
    parts[1].unlink()

    assert "tiny-00002-of-00003.gguf is missing" in complaint(parts[0])


def test_a_file_too_large_for_the_address_space(tmp_path):
    path = write_gguf(tiny_llama(vocabulary=True), tmp_path / "model.gguf")
    os.truncate(path, 5 << 30)  # sparse, so it takes no room

    assert "Cannot map the 5,368,709,120 bytes" in complaint(path)


def with_empty_norm(_):
    arrays, _ = llama_arrays()
    return safetensors_bytes(
        arrays, edit=lambda table: table["model.norm.weight"].update(shape=[16, 0])
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:10], "incomplete: it has 10 bytes"),
        (lambda data: data[:-999], "incomplete: it has {cut:,} bytes, but needs at least {size:,}"),
        (with_empty_norm, r"impossible shape \[16, 0\]"),
        (lambda data: struct.pack("<Q", 2**60) + data[8:], f"header length is {2**60:,}"),
        (lambda data: LFS_POINTER.encode(), "pointer, not the file itself.*git lfs pull"),
    ],
)
def test_a_damaged_safetensors_file(tmp_path, damage, message):
    files = folder_files(*llama_arrays())
    size = len(files["model.safetensors"])
    files["model.safetensors"] = damage(files["model.safetensors"])

    found = complaint(write_folder(tmp_path, files))

    assert re.search(message.format(size=size, cut=size - 999), found)
