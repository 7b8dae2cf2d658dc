"""A model that cannot fit is refused by name before it is read, and runs with `mapped=True`."""

import math
import os
import resource
import shutil
import subprocess

import attrs
import numpy as np
import pytest

import inferloom
from inferloom.errors import ModelTooLarge
from inferloom_cpu import _limits, _loading
from support import cli, llama_cpp
from support.gguf_files import write_gguf_parts
from support.tiny_models import tiny_llama

GB = 1 << 30
MEMINFO = "MemTotal: 16777216 kB\nMemAvailable: 1 kB\nAnonPages: 3145728 kB\nShmem: 1048576 kB\n"
SWAP = {"proc/meminfo": MEMINFO + "SwapFree: 2097152 kB"}
V2 = {
    "proc/self/cgroup": "0::/a/b",
    "sys/fs/cgroup/a/b/memory.max": "max",
    "sys/fs/cgroup/a/memory.max": 5 * GB,
    "sys/fs/cgroup/a/memory.stat": f"anon {GB}\nfile {4 * GB}\nshmem 0",
}
V1 = {
    "proc/self/cgroup": "5:memory:/docker/1f\n4:cpu:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 5 * GB,
    "sys/fs/cgroup/memory/memory.stat": f"total_rss {GB}\ntotal_cache {4 * GB}",
}


@pytest.mark.parametrize(
    ("files", "private", "resident"),
    [
        ({"proc/meminfo": ""}, math.inf, math.inf),
        ({}, 12, 12),
        (SWAP, 14, 12),
        (V2, 4, 4),
        (V2 | SWAP, 6, 4),
        (V2 | SWAP | {"sys/fs/cgroup/a/memory.swap.max": 0}, 4, 4),
        (V1, 4, 4),
        (V1 | SWAP | {"sys/fs/cgroup/memory/memory.memsw.limit_in_bytes": 6 * GB}, 5, 4),
    ],
)
def test_the_page_cache_and_swap_count_as_room(tmp_path, files, private, resident):
    for name, text in ({"proc/meminfo": MEMINFO} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _limits.private_room(tmp_path).size == private * GB
    assert _limits.resident_room(tmp_path).size == resident * GB


def test_auto_refuses_what_cannot_fit_before_it_reads_a_matrix(monkeypatch):
    room = _limits.Room(100_000, "the cgroup's memory limit")
    monkeypatch.setattr(_loading, "private_room", lambda: room)
    model = tiny_llama()
    matrices = {name: tensor for name, tensor in model.tensors.items() if tensor.shape[1:]}
    unreadable = {name: attrs.evolve(tensor, read=None) for name, tensor in matrices.items()}

    with pytest.raises(ModelTooLarge, match=r"cgroup's memory limit leaves 0.1 MB.*mapped=True"):
        inferloom.load(model.with_tensors(unreadable))


def capped(size, *arguments, cache):
    """Run a command whose private memory is limited to `size` bytes."""
    limit = f'ulimit -d {int(size) // 1024} && exec "$@"'
    command = ["sh", "-c", limit, "sh", *cli.PROGRAM, *map(str, arguments)]
    # NumPy's BLAS, which `cpu` does not use, reserves memory for each core.
    environment = os.environ | {"INFERLOOM_CACHE": str(cache), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan reserves terabytes")
def test_under_a_real_limit_the_error_names_the_flag_that_then_works(tmp_path):
    path, rows = tmp_path / "model.gguf", 1_200_000
    table = inferloom.Tensor.from_array("table", np.zeros((rows, 64), np.float32))
    model = tiny_llama(tied=True).with_tensors({"token_embd.weight": table})
    write_gguf_parts(model, path)
    command = ["bench", "-m", path, "-t", 1, "-p", 0, "-n", 1, "-r", 1, "--no-warmup"]

    refused = capped(table.nbytes, *command, cache=tmp_path)
    done = capped(table.nbytes, *command, "--mapped", cache=tmp_path)

    assert refused.returncode == 1
    assert "ulimit -d" in refused.stderr and "with --mapped" in refused.stderr
    assert done.returncode == 0, done.stderr
    for large in (path, *tmp_path.glob("packed/*.packed")):
        large.unlink()


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.parametrize("weight_type", ["F16", "Q8_0", "Q4_K_M"])
def test_granite_answers_with_private_memory_for_60_percent_of_its_file(weight_type, tmp_path):
    path = llama_cpp.gguf("ibm-granite/granite-3.1-1b-a400m-instruct", weight_type)
    question = ["-p", "What is the capital of France?", "-n", 12, "--temp", 0]
    command, cap = ["chat", "-m", path, "-t", 2, *question], 0.6 * path.stat().st_size

    assert "with --mapped" in capped(cap, *command, cache=tmp_path).stderr
    for start in ("writes the copy", "maps it"):
        done = capped(cap, *command, "--mapped", cache=tmp_path)
        assert "Paris" in done.stdout, done.stderr
        assert ("Writing" in done.stderr) == (start == "writes the copy")
    shutil.rmtree(tmp_path / "packed")


def test_a_limit_on_address_space_is_not_blamed_on_copying(monkeypatch):
    limits = {resource.RLIMIT_AS: (1, 1), resource.RLIMIT_DATA: (-1, -1)}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    with pytest.raises(ModelTooLarge, match=r"ulimit -v.*applies with mapped=True too"):
        inferloom.load(tiny_llama())
