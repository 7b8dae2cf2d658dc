import gc
import os
import re
from pathlib import Path

import numpy as np
import pytest

from inferloom.errors import ModelFileError
from inferloom.tensor import F32
from inferloom_files import MappedFile

MEGABYTE = 1 << 20
COLUMNS = 1000
ROWS = 16_000

needs_proc = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's /proc")


@pytest.fixture
def path(tmp_path):
    """64 MB, whose every value is the number of its row."""
    np.repeat(np.arange(ROWS, dtype=np.float32), COLUMNS).tofile(tmp_path / "weights")
    yield tmp_path / "weights"
    (tmp_path / "weights").unlink(missing_ok=True)


def matrix(path):
    return MappedFile(path).tensor("matrix", (ROWS, COLUMNS), F32, 0)


def resident_sizes(path):
    """For each mapping of the file, how many of its bytes are in this process's memory."""
    mappings = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1:]
    return [int(re.search(r"Rss:\s+(\d+) kB", text)[1]) * 1024 for text in mappings]


def descriptors(path):
    return [link for link in Path("/proc/self/fd").iterdir() if link.resolve() == path]


@needs_proc
def test_pages_stay_only_while_an_array_uses_them(path):
    tensor = matrix(path)
    assert resident_sizes(path) == []

    derived = tensor.floats(0, ROWS)[:, ::100]
    assert derived.max() == ROWS - 1
    assert resident_sizes(path)[0] > 60 * MEGABYTE

    del derived
    assert resident_sizes(path) == [0]
    for start, stop in tensor.row_ranges():
        assert tensor.floats(start, stop).min() == start
        assert resident_sizes(path)[0] < MEGABYTE


def test_an_array_keeps_its_values_when_its_neighbours_and_its_file_are_gone(path):
    tensor = matrix(path)
    kept = tensor.floats(10, 11)
    assert tensor.floats(0, 20).max() == 19

    del tensor
    path.unlink()

    assert (kept == 10).all()


@needs_proc
@pytest.mark.parametrize("reads", [0, 3])
@pytest.mark.filterwarnings("error")
def test_a_file_takes_one_descriptor_and_gives_it_back(path, reads):
    tensor = matrix(path)
    arrays = [tensor.read(row, row + 1) for row in range(reads)]
    assert len(descriptors(path)) == 1

    gc.disable()  # a cycle would put the closing off until some later collection
    try:
        del tensor, arrays
        assert (descriptors(path), resident_sizes(path)) == ([], [])
    finally:
        gc.enable()


def test_a_file_that_shrinks_gives_an_error_and_no_crash(path):
    tensor = matrix(path)
    tensor.read(0, 1)
    os.truncate(path, MEGABYTE)

    with pytest.raises(ModelFileError, match="cut short after it was opened"):
        tensor.to_numpy()


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(ModelFileError, match="not a regular file"):
        MappedFile(tmp_path / "pipe")
