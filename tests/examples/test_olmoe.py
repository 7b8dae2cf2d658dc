"""The example of a mixture of experts in a package of its own."""

import ast
import importlib
import tomllib

import pytest
from numpy.testing import assert_allclose

import inferloom
from support import assets, mixtures, references
from support.references import BYTE_IDS, load, load_exact

PACKAGE = assets.ROOT / "examples" / "olmoe"
PLUGINS = [PACKAGE / "my_olmoe.py"]


def random_olmoe(folder, **settings):
    # llama.cpp takes OLMoE's heads to be ungrouped.
    sizes = mixtures.GEOMETRY | {"num_experts": 7, "num_key_value_heads": 6}
    return references.random_model("OlmoeForCausalLM", folder, **sizes | settings)


def test_is_one_short_module_that_uses_public_names_only():
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    source = (PACKAGE / f"{project['entry-points']['inferloom']['olmoe']}.py").read_text()
    assert len(source.splitlines()) < 80

    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    assert [node.module for node in imports] == ["inferloom", "inferloom_layers"]
    for node in imports:
        public = importlib.import_module(node.module).__all__
        assert {alias.name for alias in node.names} <= set(public)


@pytest.mark.reference
@pytest.mark.parametrize("settings", [{}, {"norm_topk_prob": True, "num_key_value_heads": 2}])
def test_random_model_matches_transformers_and_converts_for_llama_cpp(settings, tmp_path):
    expected = references.forward(random_olmoe(tmp_path, **settings), BYTE_IDS)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf", PLUGINS)

    for source in (tmp_path, gguf):
        for backend in references.BACKENDS:
            with load_exact(source, backend, plugins=PLUGINS) as model:
                assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)
    if not settings:  # llama.cpp never divides OLMoE's weights by their sum
        assert_allclose(references.llama_cpp_logits(gguf), expected, atol=1e-3)


@pytest.mark.reference
def test_setting_that_is_not_implemented_is_refused_by_name(tmp_path):
    random_olmoe(tmp_path, clip_qkv=8.0)
    with pytest.raises(inferloom.UnsupportedModel, match="clip_qkv"):
        load(tmp_path, plugins=PLUGINS)
