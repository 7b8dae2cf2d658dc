"""Each way of installing, into a new environment outside the checkout, runs the main job."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import assets

pytestmark = [pytest.mark.reference, pytest.mark.slow]


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The last commit, so that no build product of the working tree can hide a missing file."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", assets.ROOT, folder)
    return folder


def install_and_ask(folder, requirement, **variables):
    run(sys.executable, "-m", "venv", folder / "environment")
    programs = folder / "environment" / "bin"
    run(programs / "pip", "install", "--no-cache-dir", requirement, env=os.environ | variables)
    model = ["-m", assets.SMOLLM2, "--quantize", "q8_0", "--json"]
    question = ["-p", "What is the capital of France?", "--temp", "0", "-n", "12"]
    answer = run(programs / "inferloom", "chat", *model, *question, cwd=folder)
    speed = run(programs / "inferloom", "bench", *model, "-p", "2", "-n", "1", cwd=folder)
    assert "Paris" in json.loads(answer.stdout)["text"]
    return json.loads(speed.stdout)["backend"], answer.stderr


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_on_the_fast_path(clone, tmp_path, kind):
    requirement = f"git+{clone.as_uri()}"
    if kind != "git":
        source = shutil.copytree(clone, tmp_path / "source")
        run(sys.executable, "-m", "build", f"--{kind}", "--outdir", tmp_path / "dist", source)
        (requirement,) = (tmp_path / "dist").iterdir()

    backend, _ = install_and_ask(tmp_path, requirement)

    assert backend == "cpu"


def test_without_a_compiler_it_runs_on_numpy_with_one_notice(clone, tmp_path):
    source = shutil.copytree(clone, tmp_path / "source")

    backend, notices = install_and_ask(tmp_path, source, CC=str(tmp_path / "no-such-compiler"))

    assert backend == "numpy"
    assert len([line for line in notices.splitlines() if "compiler" in line]) == 1
