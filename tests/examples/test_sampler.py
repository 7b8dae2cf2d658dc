"""The outside sampler of examples/no_repeat, which tests the sampler hook."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import inferloom
from support import cli
from support.assets import ROOT
from support.samplers import scores
from support.tiny_models import tiny_llama, write_gguf

PACKAGE = ROOT / "examples" / "no_repeat"
MODULE = PACKAGE / "my_no_repeat.py"


def repeats(tokens, size):
    runs = list(zip(*(tokens[start:] for start in range(size)), strict=False))
    return len(runs) - len(set(runs))


def test_uses_top_level_names_only():
    source = MODULE.read_text()
    assert re.findall(r"^(?:from|import) inferloom.*", source, re.MULTILINE) == ["import inferloom"]
    assert {"Sampler"} < set(re.findall(r"inferloom\.(\w+)", source)) <= set(inferloom.__all__)


@pytest.mark.parametrize("search", [{"temperature": 0}, {"beams": 3}, {"n": 3, "top_k": 2}])
def test_no_pair_comes_twice_in_any_answer(search):
    prompt = [5, 6, 7]
    with inferloom.load(tiny_llama(), threads=1, plugins=[MODULE]) as model:
        free = model.generate(prompt, max_tokens=60, seed=0, **search)
        done = model.generate(prompt, max_tokens=60, seed=0, no_repeat_ngram=2, **search)
    assert repeats(prompt + free.tokens, 2) > 0
    assert {repeats(prompt + each.tokens, 2) for each in (done, *done.alternatives)} == {0}


def test_its_option_becomes_a_flag(tmp_path):
    assert "--no-repeat-ngram N" in cli.run("generate", "--plugin", MODULE, "--help").out
    model = write_gguf(tiny_llama(vocabulary=True), tmp_path / "model.gguf")
    arguments = ["-m", model, "-p", "a", "-n", 60, "--temp", 0, "--ignore-eos", "--json"]
    (done,) = cli.run("generate", "--plugin", MODULE, *arguments, "--no-repeat-ngram", 1).records
    assert len(set(done["tokens"])) == 60


@pytest.mark.slow
def test_is_found_once_installed(tmp_path):
    source = shutil.copytree(PACKAGE, tmp_path / "source")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps"]
    subprocess.run([*install, "--target", tmp_path / "site", source], check=True)
    process = cli.start("plugins", env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert b"no_repeat (my-no-repeat 0.1.0)\n  sampler: no_repeat" in process.communicate()[0]


@pytest.mark.reference
@pytest.mark.parametrize("size", [1, 2, 3])
def test_bans_what_transformers_bans(size, rng):
    import torch
    from transformers import NoRepeatNGramLogitsProcessor

    spec = importlib.util.spec_from_file_location("my_no_repeat", MODULE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for length in range(1, 40):
        history = rng.integers(4, size=length).tolist()
        expected = NoRepeatNGramLogitsProcessor(size)(torch.tensor([history]), torch.zeros(1, 5))
        np.testing.assert_array_equal(scores(module.NoRepeat(size, history), [0] * 5), expected[0])
