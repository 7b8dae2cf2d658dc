"""The GPU check tells the truth, whatever its parts do. None of this needs a GPU."""

import subprocess
import sys
import venv

import pytest

from backends import gpu_check
from backends.gpu_check import Part


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the check with each part replaced by a script. Gives its status and its summary."""

    def run(**scripts):
        parts = {name: Part(["-c", script], 0) for name, script in scripts.items()}
        monkeypatch.setattr(gpu_check, "PARTS", parts)
        log = tmp_path / "log"
        status = gpu_check.main([f"--log={log}", f"--wheels={tmp_path / 'no wheels'}"])
        return status, log.read_text().partition("== summary\n")[2].splitlines()

    monkeypatch.setattr(gpu_check, "REQUIREMENTS", ["pytest"])
    return run


def test_parts_find_the_checkouts_plugins(check):
    script = """
import importlib.metadata, inferloom.registry
assert "inferloom-gpu-check" in str(importlib.metadata.distribution("inferloom").locate_file(""))
print(*inferloom.registry.discover().backends)
"""
    status, (install, only) = check(only=script)
    assert status == 0
    assert install.startswith("install: passed")
    assert only.startswith("only: passed") and only.endswith("cpu cuda numpy torch")


def test_a_failed_part_fails_the_check_and_the_next_one_runs(check):
    status, (_, first, second) = check(first="raise SystemExit('wrong rows')", second="print('ok')")
    assert status == 1
    assert first.startswith("first: FAILED") and first.endswith("exit status 1: wrong rows")
    assert second.startswith("second: passed")


def test_a_part_that_hangs_is_stopped(check, monkeypatch):
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 0)
    status, (_, hung) = check(hung="import threading; threading.Event().wait()")
    assert status == 1
    assert hung.startswith("hung: FAILED") and "out of time" in hung


def test_a_missing_wheel_is_named_and_nothing_counts_as_run(check, monkeypatch):
    monkeypatch.setattr(gpu_check, "REQUIREMENTS", ["absent-requirement"])
    status, (install, only) = check(only="pass")
    assert status == 1
    assert "FAILED" in install and "absent-requirement" in install and "--prepare" in install
    assert only.startswith("only: NOT RUN")


@pytest.mark.slow
def test_the_wheels_are_enough_where_there_is_only_numpy(tmp_path):
    wheels, python = tmp_path / "wheels", tmp_path / "bare" / "bin" / "python"
    assert gpu_check.main(["--prepare", f"--wheels={wheels}"]) == 0
    venv.create(tmp_path / "bare")
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "numpy"], check=True
    )

    command = [python, gpu_check.__file__, f"--wheels={wheels}", f"--log={tmp_path / 'log'}"]
    done = subprocess.run(command, capture_output=True, text=True)

    # Each part gets as far as the library that it lacks.
    assert done.returncode == 1
    assert "install: passed" in done.stdout
    assert "No module named 'cupy'" in done.stdout
    assert "Torch is not installed" in done.stdout
    assert "CuPy is not installed" in done.stdout.splitlines()[-2]
