"""`cache_dir` saves work after a restart, and whatever happens to it costs only that work."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

import inferloom
from inferloom._cache_dir import folder as folder_module
from inferloom._cache_dir.entry import entry_name
from inferloom._cache_dir.folder import Folder
from inferloom._engine import disk
from inferloom.errors import BackendError, InvalidInput
from support import cli
from support.tiny_hybrids import HybridPlugin, tiny_hybrid
from support.tiny_models import tiny_bert, tiny_llama, write_gguf
from support.waiting import wait_for

PROMPT = [(token * token) % 251 for token in range(210)]
OPTIONS = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}
RELEASED_BACKEND = Path(__file__).parents[1] / "released" / "float64_backend.py"


@pytest.fixture
def start(tmp_path):
    def start(source=None, **settings):
        defaults = {"backend": "cpu", "threads": 1, "cache_dir": tmp_path / "cache"}
        source = source or tiny_llama(vocabulary=True)
        return inferloom.load(source, **defaults | {"plugins": [HybridPlugin()]} | settings)

    return start


@pytest.fixture
def run(start):
    """Start, answer, and stop."""

    def run(source=None, prompt=PROMPT, **settings):
        with start(source, **settings) as model:
            return model.generate(prompt, **OPTIONS)

    return run


@pytest.fixture
def entries(tmp_path):
    """The first pages of a prompt come first."""
    return lambda: sorted(tmp_path.rglob("*.page"), key=lambda path: -path.lstat().st_mtime_ns)


@pytest.mark.parametrize("layers", ["f", "wf", "cdf", "cd", "dwfr"])
def test_a_restart_resumes_with_the_same_bits(run, layers):
    model = tiny_hybrid(layers)
    first = run(model)

    again = run(model, threads=2, step_tokens=7, parallel=2)

    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 192)
    assert again == first == run(model, cache_dir=None)


def changed_weight(model):
    values = model.tensors["blk.0.attn_k.weight"].to_numpy()
    values[-1, -1] += 1
    return model.with_tensors({"blk.0.attn_k.weight": inferloom.Tensor.from_array("k", values)})


@pytest.mark.parametrize(
    "change",
    [
        {"source": changed_weight(tiny_llama(vocabulary=True))},
        {"overrides": {"llama.rope.freq_base": 500.0}},
        {"overrides": {"llama.attention.layer_norm_rms_epsilon": 1e-3}},
        {"quantize": "q8_0"},
        {"cache_type_k": "f32"},
        {"cache_type_v": "f32"},
        {"backend": "numpy"},
    ],
    ids=lambda change: str(change)[:50],
)
def test_whatever_changes_the_bits_is_a_miss(run, change):
    run()

    assert [run(**change).usage.cached_tokens for _ in range(2)] == [0, 192]


def test_another_instruction_set_or_version_is_a_miss(run, monkeypatch):
    from inferloom_cpu import _native

    devices = _native.instruction_sets()
    assert [run(device=each).usage.cached_tokens for each in devices] == [0] * len(devices)
    assert run().usage.cached_tokens == 192
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert run().usage.cached_tokens == 0


def test_a_file_is_known_until_it_is_written_again(run, tmp_path):
    model = tiny_llama(vocabulary=True)
    path = write_gguf(model, tmp_path / "model.gguf")
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    run(path)
    assert run(path).usage.cached_tokens == 192

    write_gguf(changed_weight(model), path)
    os.utime(path, ns=times)

    assert run(path).usage.cached_tokens == 0


def flip(offset):
    def damage(path, other):
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    return damage


DAMAGE = {
    "last bit": flip(-1),
    "version": flip(8),
    "length": flip(50),
    "cut": lambda path, other: os.truncate(path, 1000),
    "empty": lambda path, other: os.truncate(path, 0),
    "longer": lambda path, other: os.truncate(path, 1 << 20),
    "another entry": lambda path, other: shutil.copy(other, path),
    "a link": lambda path, other: (path.unlink(), path.symlink_to(other)),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "gone": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_mended(run, entries, damage):
    expected = run()
    first, _, *rest = entries()
    for path in rest:
        damage(path, first)

    answers = [run(), run()]

    assert answers == [expected] * 2
    assert [each.usage.cached_tokens for each in answers] == [64, 192]


def test_with_a_damaged_state_an_earlier_one_serves(run, entries):
    model = tiny_hybrid("cdf")
    run(model, PROMPT[:80])
    earlier = set(entries())
    expected = run(model)
    (state,) = (p for p in set(entries()) - earlier if p.stat().st_size > 9000)
    flip(-1)(state, None)

    done = run(model)

    assert (done, done.usage.cached_tokens) == (expected, 64)


def test_the_folder_is_private_and_another_users_is_refused(run, tmp_path, monkeypatch):
    (folder := tmp_path / "cache" / "prefixes").mkdir(0o777, parents=True)
    run()
    assert {stat.S_IMODE(p.stat().st_mode) & 0o77 for p in (folder, *folder.iterdir())} == {0}

    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(InvalidInput, match="belongs to another user"):
        run()


def test_another_users_entry_is_not_read(tmp_path, monkeypatch):
    folder, name = Folder(tmp_path, 1 << 20), bytes(32)
    folder.write(name, np.ones(9, np.uint8), rank=0)
    assert folder.read(name) is not None

    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)

    assert folder.read(name) is None


def test_the_size_is_bounded_and_what_was_used_last_stays(run, entries, tmp_path):
    size = 20 * 12_288
    prompts = [[first, *PROMPT] for first in range(5)]
    (tmp_path / "cache" / "prefixes").mkdir(parents=True)
    (own := tmp_path / "cache" / "prefixes" / "notes.txt").write_text("not ours")
    for prompt in prompts:
        run(prompt=prompts[0], cache_dir_size=size)
        run(prompt=prompt, cache_dir_size=size)
        assert sum(path.stat().st_blocks * 512 for path in entries()) <= size

    cached = [run(prompt=prompts[n]).usage.cached_tokens for n in (0, 4, 1)]

    assert cached == [192, 192, 0] and own.exists()


def test_pages_are_saved_before_their_memory_is_reused(start, monkeypatch):
    monkeypatch.setattr(disk, "_SHARE_OF_STEPS", 0)
    prompts = [[first, *PROMPT] for first in range(3)]
    with start(cache_tokens=256, parallel=1) as model:
        expected = model.generate(prompts, **OPTIONS)
        again = model.generate(prompts, **OPTIONS)

    assert again == expected
    assert [each.usage.cached_tokens for each in again] == [192] * 3


def test_scores_and_private_prompts_are_not_saved(start, entries):
    with start() as model:
        model.score(PROMPT, [1])
        model.generate(PROMPT[1:], reuse_prefix=False, **OPTIONS)

    assert entries() == []


def fails_midway(stream, name, content):
    stream.write(content[:100].tobytes())
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_costs_only_cache(start, run, tmp_path, monkeypatch, caplog, is_foreseen):
    expected = run(cache_dir=None)
    with start() as model:
        with monkeypatch.context() as full:
            if is_foreseen:
                usage = shutil.disk_usage(tmp_path)._replace(free=1000)
                full.setattr(shutil, "disk_usage", lambda path: usage)
            else:
                full.setattr(folder_module, "write_entry", fails_midway)
            assert model.generate(PROMPT, **OPTIONS) == expected
            wait_for(lambda: caplog.records)
            assert sum(path.stat().st_size for path in tmp_path.rglob(".*")) <= 8
        assert model.generate(PROMPT, **OPTIONS) == expected

    (warning,) = caplog.messages
    assert ("nearly full" if is_foreseen else "No space left") in warning
    assert run().usage.cached_tokens == 192


def test_a_process_that_keeps_the_lock_holds_nobody_up(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk, "_PATIENCE_SECONDS", 0.05)
    expected = run(prompt=PROMPT[:80])

    with filelock.FileLock(tmp_path / "cache" / "prefixes" / ".lock"):
        assert run().usage.cached_tokens == 64

    assert "keeps the lock" in caplog.text and run(prompt=PROMPT[:80]) == expected


KILLED_IN_MID_WRITE = """
import itertools, os, signal, sys
import inferloom
from inferloom._cache_dir import folder

def write_entry(stream, name, content, write=folder.write_entry, count=itertools.count()):
    write(stream, name, content)
    if next(count) == 3:
        stream.truncate(5000)
        os.kill(os.getpid(), signal.SIGKILL)

folder.write_entry = write_entry
with inferloom.load(sys.argv[1], cache_dir=sys.argv[2], backend="cpu", threads=1) as model:
    model.generate(list(map(int, sys.argv[3:])), max_tokens=1)
"""


def test_kill_9_in_mid_write_costs_only_cache(run, tmp_path):
    path = write_gguf(tiny_llama(vocabulary=True), tmp_path / "model.gguf")
    arguments = map(str, [path, tmp_path / "cache", *PROMPT])
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_MID_WRITE, *arguments], check=False)
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.rglob(".partial"))

    answers = [run(path), run(path)]

    assert answers == [run(path, cache_dir=None)] * 2
    assert [each.usage.cached_tokens for each in answers] == [96, 192]
    assert not list(tmp_path.rglob(".partial"))


def test_two_processes_share_a_folder_that_is_too_small_for_them(start, entries, tmp_path):
    path = write_gguf(tiny_llama(vocabulary=True), tmp_path / "model.gguf")
    prompts = [f"{number % 7} {'abc ' * 50}" for number in range(40)]
    flags = ["-m", path, "-t", 1, "-np", 1, "-n", 4, "--temp", 0, "--cache-tokens", 256, "--json"]
    flags += ["--cache-dir", tmp_path / "cache", "--cache-dir-size", "300K"]
    command = [*cli.PROGRAM, "generate", *map(str, flags), *(f"-p{each}" for each in prompts)]
    with start(path, cache_dir=None) as model:
        expected = [each.text for each in model.generate(prompts, max_tokens=4, temperature=0)]

    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]

    for output in [process.communicate()[0] for process in both]:
        assert [json.loads(line)["text"] for line in output.splitlines()] == expected
    assert 0 < sum(path.stat().st_size for path in entries()) <= 300 << 10


def test_an_entry_of_version_1_is_read(tmp_path):
    shutil.copytree(Path(__file__).with_name("cache_dir_version_1"), tmp_path / "prefixes")
    name = entry_name(b"a program", "full", b"a key")

    assert Folder(tmp_path, 1 << 20).read(name).tobytes() == b"the bytes of a page"


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"cache_dir": 3}, InvalidInput, "path of a folder"),
        ({"cache_dir": ""}, InvalidInput, "path of a folder"),
        ({"cache_dir": __file__}, InvalidInput, "Cannot keep a cache in"),
        ({"cache_dir_size": 0}, InvalidInput, "cache_dir_size"),
        ({"cache_dir": None, "cache_dir_size": 9}, InvalidInput, "needs cache_dir="),
        ({"backend": "float64", "plugins": [RELEASED_BACKEND]}, BackendError, "'saved_pages'"),
    ],
)
def test_what_cannot_work_is_refused(start, settings, error, message):
    with pytest.raises(error, match=message):
        start(**settings)


def test_a_model_that_keeps_no_prefixes_says_so(start, caplog):
    start(tiny_bert()).close()

    assert "cache_dir is not used" in caplog.text
