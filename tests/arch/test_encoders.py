"""BERT's successors, tiny and random, beside transformers and llama.cpp."""

import itertools
import logging
import re

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom import testing
from inferloom.errors import UnsupportedModel
from support import llama_cpp, references
from support.references import BACKENDS, BERT_GEOMETRY, BYTE_IDS, edit_json, forward, load
from support.tiny_models import BOS, EOS, PAD, tiny_bert, write_gguf

pytestmark = pytest.mark.reference

IDS = [BOS, *BYTE_IDS, EOS]
TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
MODERN = TOKENS | {
    "num_hidden_layers": 4,
    "local_attention": 12,
    "cls_token_id": 1,
    "sep_token_id": 2,
}
GEMMA = TOKENS | {
    "use_bidirectional_attention": True,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 30,
}
FAMILIES = {
    "MPNetModel": {},
    "MPNetForMaskedLM": {},
    "DistilBertForMaskedLM": {"hidden_dim": 64},
    "ModernBertModel": MODERN,
    "ModernBertForMaskedLM": MODERN
    | {"hidden_activation": "silu", "global_attn_every_n_layers": 2, "norm_bias": True},
    "NomicBertModel": {},
    "JinaEmbeddingsV3Model": {},
    "EuroBertModel": TOKENS | {"mask_token_id": 1, "num_key_value_heads": 1},
    "EuroBertForMaskedLM": TOKENS | {"mask_token_id": 1},
    "Gemma3TextModel": GEMMA,
}


def saved(name, folder, **changes):
    """The model as transformers reads it back, since saving halves EmbeddingGemma's window."""
    references.random_model(name, folder, **BERT_GEOMETRY | FAMILIES[name] | changes)
    return references.pretrained(name, folder).base_model


@pytest.mark.parametrize("name", FAMILIES)
def test_states_are_those_of_transformers(name, tmp_path):
    expected = forward(saved(name, tmp_path), IDS)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf")
    for source, backend in itertools.product((tmp_path, gguf), BACKENDS):
        with load(source, backend) as model:
            assert model.info.jobs == ("embed",)
            assert_allclose(model.token_states(IDS), expected, atol=2e-4)
            assert_allclose(model.embed(IDS, normalize=False), expected.mean(0), atol=2e-4)


@pytest.mark.parametrize(
    "name",
    [
        "ModernBertModel",
        "NomicBertModel",
        "JinaEmbeddingsV3Model",
        "EuroBertModel",
        "Gemma3TextModel",
    ],
)
def test_llama_cpp_reads_our_file_to_the_same_vector(name, tmp_path):
    saved(name, tmp_path)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf", add_bos=True, add_eos=True)
    (expected,) = references.llama_cpp_embeddings(gguf, [references.BYTE_TEXT], "--pooling", "mean")
    with load(gguf) as model:
        assert_allclose(model.embed(references.BYTE_TEXT), expected, atol=2e-3)


@pytest.mark.parametrize("name", ["MPNetModel", "ModernBertModel", "NomicBertModel"])
def test_verify_passes(name, tmp_path):
    saved(name, tmp_path)
    testing.verify(tmp_path)


def test_nomics_own_settings_are_read(tmp_path):
    expected = forward(
        saved("NomicBertModel", tmp_path, rope_theta=300.0, layer_norm_eps=0.01), IDS
    )
    own = {"n_embd": 48, "n_inner": 64, "n_layer": 2, "n_head": 3, "layer_norm_epsilon": 0.01}
    usual = [*BERT_GEOMETRY, "rope_parameters", "layer_norm_eps", "hidden_act", "head_dim"]
    edit_json(tmp_path / "config.json", usual, rotary_emb_base=300, n_positions=8192, **own)
    with load(tmp_path) as model:
        assert model.info.context == 2048
        assert_allclose(model.token_states(IDS), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("NomicBertModel", {"moe_every_n_layers": 2}),
        ("NomicBertModel", {"rotary_emb_interleaved": True}),
        ("ModernBertModel", {"layer_types": ["sliding_attention"] * 4}),
        ("ModernBertModel", {"hidden_activation": "mish"}),
        ("MPNetModel", {"relative_attention_num_buckets": 64}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, tmp_path):
    saved(name, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        load(tmp_path)


def test_embedding_gemma_without_its_dense_layers_says_so(tmp_path, caplog):
    saved("Gemma3TextModel", tmp_path)
    with caplog.at_level(logging.WARNING), load(tmp_path):
        assert "lacks EmbeddingGemma's dense layers" in caplog.text


def test_jinas_reranker_gives_llama_cpps_score(tmp_path):
    whole = tiny_bert(jina="en", reranker=True, vocabulary=True)
    row, bias = (whole.tensors[f"cls.output.{part}"] for part in ("weight", "bias"))
    row = attrs.evolve(row, shape=(row.columns,))
    lone = {"cls.weight": row, "cls.bias": bias, "cls.output.weight": None, "cls.output.bias": None}
    gguf = write_gguf(whole.with_tensors(lone), tmp_path / "model.gguf")
    flags = ["--pooling", "rank", "--embd-normalize", -1]
    # As an array it would print a whole vector, of which only the first value is set.
    done = llama_cpp.run("llama-embedding", "-m", gguf, "-p", "tea\tplum tart", "-t", 1, *flags)
    expected = float(re.search(r"rerank score 0: +(\S+)", done.stdout)[1])
    with load(gguf, overrides={"tokenizer.ggml.add_sep_token": False}) as model:
        assert model.rerank("tea", ["plum tart"])[0].score == pytest.approx(expected, abs=2e-3)


TASKS = {"retrieval.query": "Ask: ", "separation": ""}


def jina_v3_with_tasks(folder):
    """Jina's own layout. Returns, for each task, the weights with its LoRA added."""
    from safetensors.numpy import load_file, save_file

    references.save_letter_vocabulary(folder)
    saved("JinaEmbeddingsV3Model", folder)
    plain = load_file(folder / "model.safetensors")
    rng, stored, merged = np.random.default_rng(0), {}, {task: dict(plain) for task in TASKS}
    for name, weight in plain.items():
        if weight.ndim == 1:
            stored[f"roberta.{name}"] = weight
            continue
        left = rng.normal(0, 0.4, (len(TASKS), len(weight), 4)).astype(np.float32)
        right = rng.normal(0, 0.4, (len(TASKS), 4, weight.shape[1])).astype(np.float32)
        a, b = (left, right) if "embeddings" in name else (right, left)
        stem = f"roberta.{name.removesuffix('weight')}parametrizations.weight"
        stored |= {f"{stem}.original": weight, f"{stem}.0.lora_A": a, f"{stem}.0.lora_B": b}
        for index, task in enumerate(TASKS):
            merged[task][name] = weight + left[index] @ right[index] / 4
    save_file(stored, folder / "model.safetensors")
    own = {"lora_adaptations": list(TASKS), "task_instructions": TASKS, "lora_alpha": 1}
    edit_json(
        folder / "config.json", model_type="xlm-roberta", position_embedding_type="rotary", **own
    )
    return merged


def test_jina_v3_applies_a_tasks_adapter_and_its_prefix(tmp_path):
    from safetensors.numpy import save_file

    folder, other = tmp_path / "tasks", tmp_path / "merged"
    merged = jina_v3_with_tasks(folder)
    saved("JinaEmbeddingsV3Model", other)
    _, gguf = references.with_its_gguf(folder)
    files = {task: folder / f"model-lora-{task}.gguf" for task in TASKS}
    for task, prefix in TASKS.items():
        save_file(merged[task], other / "model.safetensors")
        reference = references.pretrained("JinaEmbeddingsV3Model", other)
        for source, adapters in ((folder, None), (gguf, files)):
            with load(source, "cpu", adapters=adapters) as model:
                assert model.info.adapters == tuple(TASKS)
                expected = forward(reference, model.tokenizer.encode(f"{prefix}plum tart")).mean(0)
                vector = model.embed("plum tart", adapter=task, normalize=False)
                assert_allclose(vector, expected, atol=2e-4)
