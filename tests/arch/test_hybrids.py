"""Models with recurrent layers, beside transformers and llama.cpp."""

import functools

import pytest
from numpy.testing import assert_allclose

from support import cli, hybrids, llama_cpp, references
from support.hybrids import IN_LLAMA_CPP, LONG_IDS, VARIANTS
from support.references import BYTE_IDS, load_exact

pytestmark = pytest.mark.reference

BACKENDS = ("numpy",)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a variant's folder, and transformers' logits for it."""

    @functools.cache
    def save(variant):
        folder = tmp_path_factory.mktemp("model")
        return folder, hybrids.save(variant, folder)

    return save


@pytest.fixture(scope="module")
def llama_cpps(saved):
    llama_cpp.convert_tiny(saved(variant)[0] for variant in IN_LLAMA_CPP)
    return {variant: saved(variant)[0] / "model.gguf" for variant in IN_LLAMA_CPP}


def assert_logits(source, expected, backend="numpy"):
    with load_exact(source, backend) as model:
        assert_allclose(model.logits(LONG_IDS), expected, atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers(variant, saved):
    for backend in BACKENDS:
        assert_logits(*saved(variant), backend)


@pytest.mark.parametrize("variant", IN_LLAMA_CPP)
def test_llama_cpps_file_matches_transformers(variant, saved, llama_cpps):
    for backend in BACKENDS:
        assert_logits(llama_cpps[variant], saved(variant)[1], backend)


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_convert_writes_matches_transformers_here_and_in_llama_cpp(variant, saved, tmp_path):
    folder, expected = saved(variant)
    path = tmp_path / "model.gguf"

    cli.run("convert", folder, path, "-t", 1)

    assert_logits(path, expected)
    if variant in IN_LLAMA_CPP:
        assert_allclose(references.llama_cpp_logits(path), expected[: len(BYTE_IDS)], atol=1e-3)
