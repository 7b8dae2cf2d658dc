"""Folders that sentence-transformers saves: its modules, prompts and settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import InvalidInput, ModelFileError, UnsupportedModel
from support import references
from support.references import edit_json, load, random_bert, with_its_gguf

pytestmark = pytest.mark.reference

TEXTS = ["Tea", "A Long Walk to the Shore", "plum tart"]
PROMPTS = {"query": "Ask ", "document": "Doc"}


def modules_of(folder, *later, pooling={}):
    """`later` are (class name, arguments...), with the keywords last."""
    import torch
    from sentence_transformers.sentence_transformer import modules

    random_bert(folder / "bare")
    made = [modules.Transformer(str(folder / "bare")), modules.Pooling(48, **pooling)]
    torch.manual_seed(0)
    for name, *arguments, keywords in later:
        if activation := keywords.get("activation_function"):
            keywords = keywords | {"activation_function": getattr(torch.nn, activation)()}
        made.append(getattr(modules, name)(*arguments, **keywords))
        for parameter in made[-1].parameters():
            parameter.data.normal_(0, 0.3)
    return made


def saved(folder, *later, pooling={}, **settings):
    from sentence_transformers import SentenceTransformer

    modules = modules_of(folder, *later, pooling=pooling)
    SentenceTransformer(modules=modules, **settings).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    "later",
    [
        [("Dense", 48, 20, {})],
        [("Dense", 48, 70, {"bias": False, "activation_function": "Identity"}), ("Normalize", {})],
        [("Dense", 48, 48, {"use_residual": True, "activation_function": "GELU"})],
        [("Dense", 48, 9, {"use_residual": True, "activation_function": "SiLU"})],
        [("Normalize", {}), ("Dropout", {}), ("Dense", 48, 9, {"activation_function": "ReLU"})],
        [("LayerNorm", 48, {}), ("Dense", 48, 9, {"activation_function": "Sigmoid"})],
    ],
    ids=str,
)
def test_modules_after_the_pooling(later, tmp_path):
    expected = saved(tmp_path, *later).encode(TEXTS)
    for source in with_its_gguf(tmp_path):
        with load(source) as model:
            assert model.info.embedding_width == expected.shape[1]
            assert_allclose(model.embed(TEXTS), expected, atol=1e-4)
            assert model.embed([]).shape == (0, expected.shape[1])


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", ["mean", "cls", "weightedmean"])
def test_prompts(mode, include_prompt, tmp_path):
    pooling = {"pooling_mode": mode, "include_prompt": include_prompt}
    reference = saved(tmp_path, pooling=pooling, prompts=PROMPTS, default_prompt_name="query")
    for source in with_its_gguf(tmp_path):
        with load(source) as model:
            assert set(model.info.prompt_names) == set(PROMPTS)
            for options in ({}, {"prompt_name": "document"}, {"prompt": "So "}, {"prompt": ""}):
                expected = reference.encode(TEXTS, **options)
                assert_allclose(model.embed(TEXTS, **options), expected, atol=1e-4)
                ids = [model.embed_tokens(text, **options) for text in TEXTS]
                assert_allclose(model.embed(ids, **options), expected, atol=1e-4)


def test_shorter_vectors(tmp_path):
    reference = saved(tmp_path, ("Normalize", {}), truncate_dim=30)
    edit_json(tmp_path / "config_sentence_transformers.json", truncate_dim=30)
    expected = reference.encode(TEXTS)
    with load(tmp_path) as model:
        assert_allclose(model.embed(TEXTS), expected, atol=1e-4)
        units = expected[:, :12] / np.linalg.norm(expected[:, :12], axis=1, keepdims=True)
        assert_allclose(model.embed(TEXTS, dimensions=12), units, atol=1e-4)
        with pytest.raises(InvalidInput, match="more than the 30"):
            model.embed(TEXTS, dimensions=31)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("a", {"prompt_name": "querry"}, "Did you mean 'query'.*document, query"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "either prompt or prompt_name"),
        ("a", {"instruction": "b", "prompt": "b"}, "either instruction or prompt"),
        ([2, 9, 3], {"prompt_name": "query"}, "needs texts"),
        ("a", {"dimensions": 0}, "at least 1"),
        ("a", {"pooling": "max"}, "joins several poolings"),
    ],
)
def test_wrong_options(given, options, message, tmp_path):
    saved(tmp_path, pooling={"pooling_mode": ("cls", "mean")}, prompts=PROMPTS)
    with load(tmp_path) as model, pytest.raises(InvalidInput, match=message):
        model.embed(given, **options)


def test_a_module_that_cannot_be_applied_is_named(tmp_path):
    saved(tmp_path, ("Dense", 48, 20, {}))
    settings = tmp_path / "2_Dense" / "config.json"
    (tmp_path / "2_Dense" / "model.safetensors").unlink()
    with pytest.raises(ModelFileError, match=r"lacks 2_Dense/model\.safetensors"):
        load(tmp_path)
    edit_json(settings, activation_function="torch.nn.modules.activation.Mish")
    with pytest.raises(UnsupportedModel, match="Mish"):
        load(tmp_path)
    edit_json(settings, module_input_name="token_embeddings")
    with pytest.raises(UnsupportedModel, match="token_embeddings"):
        load(tmp_path)


@pytest.mark.parametrize("mode", ["cls", "mean", "lasttoken"])
def test_a_cross_encoder_made_of_modules(mode, tmp_path):
    from sentence_transformers import CrossEncoder

    scores = {"module_output_name": "scores", "activation_function": "Identity"}
    later = [("Dense", 48, 16, {}), ("LayerNorm", 16, {}), ("Dense", 16, 1, scores)]
    reference = CrossEncoder(modules=modules_of(tmp_path, *later, pooling={"pooling_mode": mode}))
    reference.save(str(tmp_path), create_model_card=False)
    expected = reference.predict([("Which tart", text) for text in TEXTS])
    for backend in references.BACKENDS:
        with load(tmp_path, backend) as model:
            ranked = sorted(model.rerank("Which tart", TEXTS), key=lambda each: each.index)
            assert_allclose([each.score for each in ranked], expected, atol=1e-4)


@pytest.mark.parametrize("has_modules", [False, True])
def test_an_embedder_that_keeps_its_base_models_class_loads(has_modules, tmp_path):
    geometry = references.BERT_GEOMETRY | {"num_key_value_heads": 1, "head_dim": 16}
    reference = references.random_model("Qwen3Model", tmp_path, **geometry)
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    if has_modules:
        (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.Transformer"}]')
    with load(tmp_path) as model:
        assert model.info.jobs == ("embed",)
        expected = references.forward(reference, references.BYTE_IDS)[-1]
        assert_allclose(model.embed(references.BYTE_IDS, normalize=False), expected, atol=1e-4)
