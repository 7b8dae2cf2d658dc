"""Adapters that peft trains and saves, beside peft, and GGUF's beside llama.cpp."""

import shutil

import pytest
from numpy.testing import assert_allclose

from inferloom.errors import ModelFileError, UnsupportedModel
from support import assets, cli, references
from support.adapters import random_adapter, trained
from support.references import BYTE_IDS, edit_json, forward, load, load_exact, mean_kl
from support.tiny_models import tiny_llama, write_gguf

pytestmark = pytest.mark.reference

TEXT = "Looms hum in the quiet valley, and nobody there has ever seen the sea or a ship."
GEOMETRY = references.BERT_GEOMETRY | {"num_key_value_heads": 1, "head_dim": 16}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
LATENT = {
    "num_key_value_heads": 3,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 2,
}


def assert_is_the_adapters(logits, expected, plain):
    assert mean_kl(expected, logits) < 1e-4 and mean_kl(expected, plain) > 0.02


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
        {"r": 8, "use_rslora": True, "target_modules": ["q_proj", "k_proj", "v_proj"]},
        {
            "target_modules": ["q_proj", "up_proj", "down_proj"],
            "alpha_pattern": {"up_proj": 40, r"layers\.3\..*": 2},
            "rank_pattern": {"down_proj": 20},
        },
    ],
    ids=["plain", "rank-stabilised", "per-module"],
)
def test_smollm2_gives_pefts_logits(settings, tmp_path):
    folder = assets.hub_folder(assets.SMOLLM2)
    with load(folder) as model:
        ids = model.tokenizer.encode(TEXT)
    reference = references.pretrained("LlamaForCausalLM", folder)
    expected = forward(trained(reference, tmp_path, ids, rate=1e-3, **settings), ids)
    with load_exact(folder, "cpu", adapters={"mine": tmp_path}) as model:
        assert_is_the_adapters(model.logits(ids, adapter="mine"), expected, model.logits(ids))
    with load(folder, "cpu", quantize="Q8_0", adapters={"mine": tmp_path}) as model:
        assert mean_kl(expected, model.logits(ids, adapter="mine")) < 0.01


def tiny_pair(tmp_path, name="LlamaForCausalLM", own={}, **settings):
    """The folders of a base and of its adapter, and peft's logits."""
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    references.random_model(name, base, **GEOMETRY | TOKENS | own)
    settings = {"target_modules": "all-linear", "rate": 0.04} | settings
    adapted = trained(references.pretrained(name, base), adapter, BYTE_IDS, **settings)
    return base, adapter, forward(adapted, BYTE_IDS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "own", "settings"),
    [
        ("LlamaForCausalLM", {}, {}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ("Phi3ForCausalLM", {}, {}),
        ("Gemma3ForCausalLM", {}, {}),
        ("Qwen3_5ForCausalLM", HYBRID, {}),
        ("DeepseekV3ForCausalLM", LATENT, {"target_modules": ["q_b_proj", "kv_b_proj"]}),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_folder_its_gguf_and_a_merged_file_give_pefts_logits(name, own, settings, tmp_path):
    base, adapter, expected = tiny_pair(tmp_path, name, own, **settings)
    for source in references.with_its_gguf(base):
        with load_exact(source, "cpu", adapters={"a": adapter}) as model:
            plain = model.logits(BYTE_IDS)
            assert_is_the_adapters(model.logits(BYTE_IDS, adapter="a"), expected, plain)
        cli.run("convert", source, tmp_path / "merged.gguf", "--lora", adapter)
        with load_exact(tmp_path / "merged.gguf") as model:
            assert_is_the_adapters(model.logits(BYTE_IDS), expected, plain)


def test_a_gguf_whose_keys_do_not_tell_its_row_order_needs_the_base_models_config(tmp_path):
    base, adapter, _ = tiny_pair(tmp_path, "Qwen3_5ForCausalLM", HYBRID)
    _, gguf = references.with_its_gguf(base)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(UnsupportedModel, match=r"takes the config\.json.*gone does not exist"):
        load(gguf, adapters={"a": adapter})


def test_an_adapter_beside_the_weights_is_applied_as_in_transformers(tmp_path):
    base, adapter, _ = tiny_pair(tmp_path)
    with load_exact(base) as model:
        plain = model.logits(BYTE_IDS)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    expected = forward(references.pretrained("LlamaForCausalLM", base), BYTE_IDS)
    with load_exact(base) as model:
        assert_is_the_adapters(model.logits(BYTE_IDS), expected, plain)


def test_an_encoders_adapter_fits_the_same_model_saved_with_a_head(tmp_path):
    import peft

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    bare = references.random_bert(base, "BertForMaskedLM").bert
    adapted = peft.get_peft_model(bare, peft.LoraConfig(init_lora_weights=False)).eval()
    adapted.save_pretrained(adapter)
    with load(base, adapters={"a": adapter}) as model:
        states = model.token_states(BYTE_IDS, adapter="a")
        assert abs(states - model.token_states(BYTE_IDS)).max() > 0.1
    assert_allclose(states, forward(adapted, BYTE_IDS), atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"fan_in_fan_out": True},
        {"modules_to_save": ["lm_head"]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [1]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"an_invention_of_next_year": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_we_lack_is_refused_by_name(changes, tmp_path):
    edit_json(tmp_path / "adapter_config.json", **{"peft_type": "LORA"} | changes)
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        load(tiny_llama(), adapters={"a": tmp_path})


def test_wrong_folders(tmp_path):
    base, adapter, _ = tiny_pair(tmp_path)
    references.random_model("LlamaForCausalLM", tmp_path / "other", **GEOMETRY | {"head_dim": 8})
    with pytest.raises(ModelFileError, match=r"for another model.*shape.*self_attn"):
        load(tmp_path / "other", adapters={"a": adapter})
    with pytest.raises(UnsupportedModel, match=r"is an adapter.*adapters="):
        load(adapter)
    with pytest.raises(ModelFileError, match=r"has no adapter_config\.json"):
        load(base, adapters={"a": base})
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelFileError, match="Pickles can run code"):
        load(base, adapters={"a": adapter})


def test_a_gguf_adapter_gives_llama_cpps_logits(tmp_path):
    base = tiny_llama(vocabulary=True)
    model_path = write_gguf(base, tmp_path / "model.gguf")
    adapter_path = write_gguf(random_adapter(base, only=".*")[0], tmp_path / "adapter.gguf")
    expected = references.llama_cpp_logits(model_path, "--lora", adapter_path)
    with load_exact(model_path, adapters={"a": adapter_path}) as model:
        assert_is_the_adapters(
            model.logits(BYTE_IDS, adapter="a"), expected, model.logits(BYTE_IDS)
        )
