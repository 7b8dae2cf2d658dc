"""Checks inferloom on a real GPU within ten minutes, with no network and nothing installed first.

    python tests/backends/gpu_check.py --prepare    where there is a network: fills .gpu-wheels
    python tests/backends/gpu_check.py              on the GPU's machine, with that folder

The machine needs Python, CuPy and Torch. This file needs only the standard library.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
REQUIREMENTS = [*CONFIG["project"]["dependencies"], "filelock", "hypothesis", "pytest"]
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MOST_WHEEL_BYTES = 56 << 20  # so that the folder stays easy to copy to another machine

TOTAL_SECONDS = 570
INSTALL_SECONDS = 120
PYTEST = ["-m", "pytest", "-v", "--tb=short", "--maxfail=40", "-p", "no:cacheprovider"]
TORCH_TESTS = "tests/backends/torch/test_torch_backend.py"


class Part(NamedTuple):
    """Python's arguments, and the seconds that earlier parts must leave for this one."""

    arguments: list[str]
    seconds: float


PARTS = {
    "cuda": Part([*PYTEST, "-m", "not slow", "tests/backends/cuda/test_cuda_conformance.py"], 240),
    "torch": Part([*PYTEST, f"{TORCH_TESTS}::test_case", f"{TORCH_TESTS}::test_model"], 120),
    "benchmark": Part(["benchmarks/gpu_decode.py"], 150),
}


class Failure(Exception):
    pass


class Log:
    """Writes to a file and to the screen at once, so that a killed run leaves all that it did."""

    def __init__(self, file):
        self._file = file

    def write(self, line):
        for stream in (self._file, sys.stdout):
            print(line, file=stream, flush=True)

    def run(self, command, deadline, environment=None):
        """Run a program into the log. Returns its last line, or raises `Failure` with it."""
        last_line = ""

        def copy_output():
            nonlocal last_line
            with process.stdout:
                for line in process.stdout:
                    self.write(line.rstrip())
                    last_line = line.strip("= \n") or last_line

        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        reader = threading.Thread(target=copy_output, daemon=True)
        reader.start()
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.kill()
            # A process that is stuck in the driver may never die, so these waits are bounded.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            reader.join(2)
        if status != 0:
            cause = "out of time" if status is None else f"exit status {status}"
            raise Failure(f"{cause}: {last_line}")
        return last_line


def prepare(wheels, processor):
    """Download the wheels of every requirement but NumPy, which CuPy brings, for each Python."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={tag}_{processor}" for tag in tags]
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        for version in PYTHONS:
            target = [f"--python-version={version}", *platforms, f"--dest={folder}"]
            if subprocess.run([*download, *target, "pip", *REQUIREMENTS]).returncode:
                sys.exit(f"pip could not download the wheels for Python {version}.")
        found = [path for path in Path(folder).iterdir() if not path.name.startswith("numpy-")]
        size = sum(path.stat().st_size for path in found)
        if size > MOST_WHEEL_BYTES:
            sys.exit(f"The wheels take {size >> 20} MiB, which is over {MOST_WHEEL_BYTES >> 20}.")
        wheels.mkdir(parents=True, exist_ok=True)
        for stale in wheels.glob("*.whl"):
            stale.unlink()
        for path in found:
            shutil.move(path, wheels)
    print(f"{wheels} holds {len(found)} wheels, {size / 2**20:.0f} MiB in all.")


def install(log, site, wheels, deadline):
    """Put into `site` the checkout's entry points, and the requirements that the machine lacks.

    A virtual environment would not do: CuPy looks for NVIDIA's libraries in the interpreter's own.
    """
    carried_pip = next(wheels.glob("pip-*.whl"), None)
    pip = [sys.executable, *([carried_pip / "pip"] if carried_pip else ["-m", "pip"])]
    pip += ["--isolated", "install", "--quiet", "--no-index", "--no-cache-dir"]
    pip += ["--disable-pip-version-check", "--root-user-action=ignore"]
    # With --target pip overlooks what the machine has, so a dry run first finds what is missing.
    report = site / "missing.json"
    links = [f"--find-links={wheels}"] if wheels.is_dir() else []
    try:
        log.run([*pip, "--dry-run", f"--report={report}", *links, *REQUIREMENTS], deadline)
    except Failure as failure:
        raise Failure(f"{failure}. Was {wheels} filled by --prepare and brought along?") from None
    missing = json.loads(report.read_text(encoding="utf-8"))["install"]
    if missing:
        files = [each["download_info"]["url"] for each in missing]
        log.run([*pip, "--no-deps", "--no-compile", f"--target={site}", *files], deadline)
    register_checkout(site)
    names = sorted(each["metadata"]["name"] for each in missing)
    return f"the checkout, and from wheels {', '.join(names) or 'nothing'}"


def register_checkout(site):
    """Like an editable install, less the minutes of compiling C that no part here would use."""
    project = CONFIG["project"]
    folder = site / f"inferloom-{project['version']}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: inferloom\nVersion: {project['version']}\n"
    )
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {module}" for name, module in entries.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))


def environment_for(site, torch_device):
    sources = [ROOT / each for each in CONFIG["tool"]["setuptools"]["packages"]["find"]["where"]]
    paths = [site, *sources, ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONSAFEPATH": "1",  # or an old build's egg-info in the checkout would name the plugins
        "PYTHONUNBUFFERED": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "INFERLOOM_TEST_GPU": "1",
        "INFERLOOM_TEST_TORCH_DEVICE": torch_device,
    }


def describe_machine(log):
    log.write(f"Python {platform.python_version()} on {platform.platform()}")
    for package in importlib.metadata.distributions():
        name = package.name or ""
        if name in ("numpy", "pytest", "torch") or name.startswith("cupy"):
            log.write(f"{name} {package.version}")
    try:
        log.run(["nvidia-smi"], time.monotonic() + 10)
    except (Failure, OSError) as error:
        log.write(f"nvidia-smi did not run: {error}")


def check(log, names, wheels, torch_device):
    """Install, and run the named parts. Returns whether all of that passed."""
    deadline = time.monotonic() + TOTAL_SECONDS
    summary = []

    def attempt(title, action, *arguments):
        log.write(f"\n== {title}")
        began = time.monotonic()
        try:
            has_passed, detail = True, action(*arguments)
        except Failure as failure:
            has_passed, detail = False, str(failure)
        verdict = "passed" if has_passed else "FAILED"
        summary.append(f"{title}: {verdict} in {time.monotonic() - began:.0f} s; {detail}")
        return has_passed

    describe_machine(log)
    with tempfile.TemporaryDirectory(prefix="inferloom-gpu-check-") as folder:
        site = Path(folder)
        passed = [
            attempt("install", install, log, site, wheels, time.monotonic() + INSTALL_SECONDS)
        ]
        environment = environment_for(site, torch_device)
        for index, name in enumerate(names):
            title = f"torch on {torch_device}" if name == "torch" else name
            if not passed[0]:
                summary.append(f"{title}: NOT RUN, since the install failed")
                continue
            end = deadline - sum(PARTS[later].seconds for later in names[index + 1 :])
            command = [sys.executable, *PARTS[name].arguments]
            passed.append(attempt(title, log.run, command, end, environment))
    log.write("\n".join(["\n== summary", *summary]))
    return all(passed)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run just these parts")
    add("--log", type=Path, default=ROOT / "build" / "gpu-check.log", help="(build/gpu-check.log)")
    add("--torch-device", default="cuda", metavar="DEVICE", help="(cuda)")
    add("--wheels", type=Path, default=ROOT / ".gpu-wheels", metavar="FOLDER", help="(.gpu-wheels)")
    add(
        "--prepare",
        nargs="?",
        const="x86_64",
        choices=["x86_64", "aarch64"],
        help="only refill that folder, with wheels for Linux on this processor (x86_64)",
    )
    options = parser.parse_args(arguments)
    wheels = options.wheels.resolve()
    if options.prepare:
        prepare(wheels, options.prepare)
        return 0
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with options.log.open("w", encoding="utf-8") as file:
        has_passed = check(Log(file), options.only, wheels, options.torch_device)
    print(f"The log is in {options.log}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
