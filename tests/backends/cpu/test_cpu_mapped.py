"""With `mapped=True` the weights come from a packed copy, which is never a wrong answer."""

import ctypes
import json
import math
import mmap
import os
import re
import resource
import runpy
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

import inferloom
from inferloom.errors import InferloomError
from inferloom.loader import SourceFile, fingerprint
from inferloom.registry import discover
from inferloom.tensor import Tensor, TracedRead
from inferloom.testing._trial import Trial
from inferloom.testing._weight_types import random_matrix
from inferloom_cpu import _copy_file, _limits, _mapped, _native, _weights
from support import cli
from support.gguf_files import folder_files, llama_arrays, opened, write_folder, write_gguf_parts
from support.programs import evaluate, given
from support.tiny_models import tiny_llama

PROMPT = list(range(3, 40))
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packed"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf")


def write(path, seed=0):
    write_gguf_parts(tiny_llama(seed=seed), path)
    return path


def logits(source, **options):
    with inferloom.load(source, backend="cpu", threads=2, **options) as model:
        return model.logits(PROMPT)


def check(source, **options):
    mapped = logits(source, mapped=True, **options)
    np.testing.assert_array_equal(mapped, logits(source, **options))
    return mapped


def copies(folder):
    return sorted(each for each in folder.iterdir() if each.name != ".lock")


def python(script, *arguments, **settings):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes | settings)


def mapping_kilobytes(folder, process="self"):
    """The sizes that Linux gives for a process's mapping of the copy in `folder`."""
    entry = Path(f"/proc/{process}/smaps").read_text().split(str(folder))[1].split("VmFlags")[0]
    return {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", entry)}


def cached_share(path):
    """How much of a file is in the page cache."""
    data = np.memmap(path, mode="r")
    pages = np.zeros(-(-data.size // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(data.ctypes, ctypes.c_size_t(data.size), pages.ctypes) == 0
    return (pages & 1).mean()


@pytest.mark.parametrize("device", _native.instruction_sets())
def test_every_type_gives_the_same_bits_as_in_memory(device, rng, monkeypatch):
    monkeypatch.setattr("inferloom.tensor._ELEMENTS_PER_SLICE", 32 * 256)
    trial = Trial("cpu", discover(), device=device, threads=1)
    x = given(rng.standard_normal((3, 256)))
    types = discover().weight_types
    matrices = [
        random_matrix(trial, types[name], (1, 33, 70)[number % 3], 256)
        for number, name in enumerate(_native.TYPES)
    ]
    value = x.graph.concatenate(*(x.graph.linear(x, matrix) for matrix in matrices))

    mapped = evaluate(value, 3, device=device, mapped=True)

    np.testing.assert_array_equal(mapped, evaluate(value, 3, device=device))


def test_a_second_start_maps_the_copy_and_packs_nothing(path, folder, monkeypatch, caplog):
    expected = check(path)
    (copy,) = copies(folder)
    (notice,) = caplog.messages
    assert str(copy) in notice and "delete that file" in notice
    assert (folder.stat().st_mode & 0o777, copy.stat().st_mode & 0o777) == (0o700, 0o600)

    monkeypatch.delattr(_native, "pack")
    monkeypatch.delattr(_native, "fill")
    # The server opens a model's files before it loads them.
    with inferloom.load(opened(path), mapped=True) as model:
        np.testing.assert_array_equal(model.logits(PROMPT), expected)
        maps = Path("/proc/self/maps").read_text().splitlines()
        assert {line.split()[1] for line in maps if line.endswith(str(copy))} == {"r--s"}
    assert str(copy) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("how", ["in place", "renamed over", "linked anew"])
def test_a_changed_source_replaces_its_copy(how, path, folder, tmp_path):
    link = tmp_path / "link.gguf"
    link.symlink_to(path)
    before, status = check(link), path.stat()
    other = write(tmp_path / "other.gguf", seed=1)
    if how == "in place":
        path.write_bytes(other.read_bytes())
    elif how == "renamed over":
        other.replace(path)
    else:
        link.unlink()
        link.symlink_to(other)
    os.utime(link, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert not np.allclose(check(link), before)
    assert len(copies(folder)) == 1


def test_a_running_model_outlives_its_copy(path, folder):
    with inferloom.load(path, mapped=True) as model:
        expected = model.logits(PROMPT)
        path.unlink()
        check(write(path, seed=1))
        np.testing.assert_array_equal(model.logits(PROMPT), expected)


def test_only_copies_of_sources_that_are_gone_are_removed(path, folder, tmp_path):
    gone = write(tmp_path / "gone.gguf")
    check(path)
    check(gone)
    newer = json.dumps({"version": 2}).encode()
    (folder / "newer.packed").write_bytes(newer + struct.pack("<Q", len(newer)) + _copy_file.MAGIC)
    (folder / ".model.packed.0a1b2c3d.partial").write_bytes(b"left where O_TMPFILE is lacking")
    gone.unlink()

    check(path, quantize="Q8_0")

    assert [copy.stem.split("-")[0] for copy in copies(folder)] == ["model", "model", "newer"]


@pytest.mark.parametrize("damage", ["cut", "emptied", "overwritten", "foreign", "pipe"])
def test_a_damaged_copy_is_written_again(damage, path, folder, tmp_path):
    check(write(tmp_path / "other.gguf", seed=1))
    check(path)
    copy, other = copies(folder)
    whole = copy.read_bytes()
    if damage == "foreign":
        shutil.copy2(other, copy)
    elif damage == "pipe":
        copy.unlink()
        os.mkfifo(copy)
    else:
        contents = {"cut": whole[:-4096], "emptied": b"", "overwritten": bytes(999) + whole[999:]}
        copy.write_bytes(contents[damage])

    check(path)
    assert copy.read_bytes()[:-1000] == whole[:-1000]


def test_the_key_follows_whatever_decides_the_bytes(tmp_path, folder, monkeypatch):
    source = write_folder(tmp_path / "model", folder_files(*llama_arrays(width=64)))
    keys = set()

    def is_new(source, **options):
        check(source, **options)
        latest = max(copies(folder), key=lambda copy: copy.stat().st_ctime_ns)
        with latest.open("rb") as stream:
            key = _copy_file.read_record(stream)[0].key
        return key not in keys and not keys.add(key)

    assert is_new(source) and not is_new(source)
    assert is_new(source, quantize="Q8_0") and is_new(source, quantize="Q4_0")
    assert is_new(source, device="generic") or _native.instruction_sets() == ["generic"]

    # The rows of q and k are reordered by head.
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4}))
    assert is_new(source)

    checkpoint, name = opened(source), "blk.0.ffn_up.weight"
    up = checkpoint.tensors[name]
    for factor in (2, 3):

        def scaled(start, stop, factor=factor):
            """All but the first row, of which the key has a sample."""
            factors = np.where(np.arange(start, stop) > 0, factor, 1).astype(np.float32)
            return (up.floats(start, stop) * factors[:, None]).view(np.uint8)

        for read in (scaled, TracedRead(scaled, (up, factor))):
            assert is_new(checkpoint.with_tensors({name: attrs.evolve(up, read=read)}))

    f16 = discover().weight_types["F16"]
    for kind in (f16, attrs.evolve(f16, quantize=lambda values: f16.quantize(-values))):
        assert is_new(checkpoint.with_tensors({name: up.converted(kind)}))

    for module in (_native, _weights):
        edited = tmp_path / "edited"
        edited.write_bytes(Path(module.__file__).read_bytes() + b"\n")
        with monkeypatch.context() as patch:
            patch.setattr(module, "__file__", str(edited))
            assert not is_new(source)  # it may not be the code that runs
            patch.setattr(_mapped, "_IMPORTED", math.inf)
            assert is_new(source)


def test_a_view_whose_code_changed_while_the_process_ran_is_read_in_full(tmp_path, monkeypatch):
    (code := tmp_path / "view.py").write_text("def read(start, stop): return rows[start:stop]")

    def fingerprint_of(value):
        tensor = Tensor.from_array("w", np.full((2, 32), value, np.float32))
        read = runpy.run_path(str(code), {"rows": tensor.read(0, 2)})["read"]
        return fingerprint([attrs.evolve(tensor, read=TracedRead(read, ("the same",)))])

    assert fingerprint_of(1) != fingerprint_of(2)
    monkeypatch.setattr("inferloom._checkpoint.fingerprint._STARTED", math.inf)
    assert fingerprint_of(1) == fingerprint_of(2)


def test_weights_without_files_get_a_copy_that_nothing_else_can_find(folder, caplog):
    first, second = (check(tiny_llama(seed=seed)) for seed in (0, 1))

    assert not np.allclose(first, second)
    assert copies(folder) == []
    assert "temporary" in caplog.text


def test_a_checkpoint_whose_file_has_changed_does_not_get_the_old_copy(path, tmp_path):
    checkpoint = opened(path)
    before = check(checkpoint)
    with path.open("r+b") as stream:
        stream.write(write(tmp_path / "other.gguf", seed=1).read_bytes())

    assert not np.allclose(check(checkpoint), before)


PAUSING = """
import sys, inferloom
from inferloom_cpu import _copy_folder

def pause(*arguments, write=_copy_folder.write_record):
    print("writing", flush=True)
    sys.stdin.readline()
    write(*arguments)

_copy_folder.write_record = pause
print(inferloom.load(sys.argv[1], mapped=True).logits([1, 2]).sum())
"""


def test_one_process_writes_and_a_killed_one_leaves_nothing(path, folder):
    with python(PAUSING, path, stdin=subprocess.PIPE) as killed:
        assert killed.stdout.readline() == "writing\n"
        killed.send_signal(signal.SIGKILL)
    assert list(folder.glob("*.packed")) == []

    with python(PAUSING, path, stdin=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == "writing\n"
        script = "import logging; logging.basicConfig()" + PAUSING
        with python(script, path, stdin=subprocess.DEVNULL) as waiter:
            assert "Waiting for another process" in waiter.stderr.readline()
            assert writer.communicate("\n")[0] == waiter.communicate()[0]
    assert (writer.returncode, waiter.returncode, len(copies(folder))) == (0, 0, 1)


def test_a_write_that_fails_is_an_error_and_leaves_nothing(path, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(InferloomError, match=r"File too large\. Set INFERLOOM_CACHE"):
            inferloom.load(path, mapped=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert copies(folder) == []


def test_a_full_disk_or_a_foreign_folder_is_refused_before_packing(path, folder, monkeypatch):
    monkeypatch.delattr(_native, "pack")
    usage = shutil.disk_usage(path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "0.1 MB free" in cli.refusal("bench", "-m", path, "--mapped")

    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    message = cli.refusal("bench", "-m", path, "--mapped")
    assert "belongs to another user" in message and "without --mapped" in message


def test_version_1_is_what_is_written_and_read(tmp_path):
    stored = (
        b'weights{"version": 1, "key": "k", '
        b'"sources": [{"path": "/m", "stamp": "1 2 3 4"}], "modified": 8}'
        b"\x5a\0\0\0\0\0\0\0inferloom packed"
    )
    record = _copy_file.Record(key="k", sources=(SourceFile("/m", "1 2 3 4"),), modified=8)
    with (tmp_path / "copy").open("w+b") as stream:
        _copy_file.write_weights(stream, [b"wei", b"ghts"])
        _copy_file.write_record(stream, record)
        assert _copy_file.read_record(stream) == (record, 7)
    assert (tmp_path / "copy").read_bytes() == stored


@pytest.mark.parametrize("fits", [True, False])
def test_pages_are_read_at_the_start_only_if_all_fit(fits, tmp_path, folder, monkeypatch):
    source, path = tiny_llama(experts=5, feed_forward=70), tmp_path / "mixture.gguf"
    write_gguf_parts(source, path)
    size = sum(tensor.nbytes for tensor in source.tensors.values())
    room = _limits.Room(2 * size if fits else size, "a test")
    monkeypatch.setattr(_limits, "resident_room", lambda: room)

    with inferloom.load(path, mapped=True) as model:
        resident = mapping_kilobytes(folder)["Rss"] * 1024
        np.testing.assert_array_equal(model.logits(PROMPT), logits(path))

    assert resident > 0.95 * size if fits else resident == 0


def test_two_processes_share_the_pages_of_the_weights(path, folder):
    script = """
import sys, inferloom
model = inferloom.load(sys.argv[1], mapped=True)
print(model.logits([1, 2]).sum(), flush=True)
sys.stdin.read()
"""
    with (
        inferloom.load(path, mapped=True) as model,
        python(script, path, stdin=subprocess.PIPE) as other,
    ):
        assert other.stdout.readline() == f"{model.logits([1, 2]).sum()!s}\n"
        for process in ("self", other.pid):
            sizes = mapping_kilobytes(folder, process)
            assert sizes["Shared_Clean"] + sizes["Shared_Dirty"] == sizes["Size"]


def test_experts_that_no_token_chose_stay_on_disk(tmp_path, folder, monkeypatch):
    source = tiny_llama(layers=1, width=128, feed_forward=512, experts=96)
    write_gguf_parts(source, path := tmp_path / "mixture.gguf")
    monkeypatch.setattr(_limits, "resident_room", lambda: _limits.Room(1, "a test"))
    with inferloom.load(path, mapped=True) as model:
        expected = model.logits([7])
    (copy,) = copies(folder)
    with copy.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(copy) > 0.5:
        pytest.skip("the temporary folder is in memory, not on a disk")

    with inferloom.load(path, mapped=True) as model:
        np.testing.assert_array_equal(model.logits([7]), expected)

    # Two experts are 2% of the copy, and the huge pages of the other matrices at most 12%.
    assert 0.02 < cached_share(copy) < 0.16
