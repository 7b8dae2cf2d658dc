"""The example of an architecture in a package of its own."""

import ast
import shutil
import tomllib

import pytest
from numpy.testing import assert_allclose

import inferloom
from support import assets, llama_cpp, real_decoders, references
from support.references import BYTE_IDS, load, load_exact, on_both_backends
from support.tiny_models import BYTE_VOCABULARY_SIZE

PACKAGE = assets.ROOT / "examples" / "gpt2"
PLUGINS = [PACKAGE / "my_gpt2.py"]


def random_gpt2(folder, **settings):
    geometry = {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 256}
    return references.random_model(
        "GPT2LMHeadModel", folder, vocab_size=BYTE_VOCABULARY_SIZE, **geometry, **settings
    )


def llama_cpp_gguf(repository):
    """llama.cpp's converter fails on the attention masks that this folder stores, so they go."""
    from safetensors.numpy import load_file, save_file

    def make(path):
        folder = path.parent / "folder"
        source = assets.hub_folder(repository)
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        arrays = load_file(source / "model.safetensors")
        kept = {name: array for name, array in arrays.items() if not name.endswith(".attn.bias")}
        save_file(kept, folder / "model.safetensors")
        llama_cpp.convert(folder, path)

    return assets.cached("gpt2-F16.gguf", make)


def test_is_one_short_module_that_uses_top_level_names_only():
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    source = (PACKAGE / f"{project['entry-points']['inferloom']['gpt2']}.py").read_text()
    assert len(source.splitlines()) < 120

    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            assert [alias.name for alias in node.names] == ["inferloom"]
        elif isinstance(node, ast.ImportFrom):
            assert node.module == "inferloom"
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "inferloom":
            used.add(node.attr)
    assert {"Graph", "hookimpl"} <= used <= set(inferloom.__all__)


@pytest.mark.reference
@on_both_backends
@pytest.mark.parametrize("source", [assets.hub_folder, llama_cpp_gguf], ids=["folder", "gguf"])
def test_logits_and_greedy_tokens_match_transformers(source, backend):
    with load(source(assets.GPT2), backend, plugins=PLUGINS) as model:
        real_decoders.expected(assets.GPT2).check(model)


@pytest.mark.reference
@pytest.mark.parametrize("tied", [True, False])
def test_random_model_matches_transformers_and_converts_for_llama_cpp(tied, tmp_path):
    expected = references.forward(random_gpt2(tmp_path, tie_word_embeddings=tied), BYTE_IDS)
    with load_exact(tmp_path, plugins=PLUGINS) as model:
        assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf", PLUGINS)
    # llama.cpp looks GELU up in a float16 table.
    assert_allclose(references.llama_cpp_logits(gguf), expected, atol=2e-2)


@pytest.mark.reference
def test_setting_that_is_not_implemented_is_refused_by_name(tmp_path):
    random_gpt2(tmp_path, scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(inferloom.UnsupportedModel, match="scale_attn_by_inverse_layer_idx"):
        load(tmp_path, plugins=PLUGINS)
