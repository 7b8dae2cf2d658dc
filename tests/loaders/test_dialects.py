"""GGUFs as makers other than llama.cpp write them."""

import base64

import attrs
import numpy as np
import pytest

import inferloom
from inferloom import Tensor
from support import cli
from support.gguf_files import opened, write_gguf_parts
from support.references import BYTE_IDS, load
from support.tiny_models import BYTE_VOCABULARY_SIZE, tiny_gemma, tiny_llama
from support.tiny_variants import tiny_gemma4, tiny_latent

TOWER = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.norm.weight"], Tensor.from_array("", [1.0]))
SIZES = {"width": 16, "heads": 2, "kv_heads": 1, "feed_forward": 16}


def written(model, path, changes={}):
    """`changes` replace keys, or remove those that are None."""
    metadata = {
        key: value for key, value in (model.metadata | changes).items() if value is not None
    }
    return write_gguf_parts(attrs.evolve(model, metadata=metadata), path)[0]


def logits(source):
    with load(source) as model:
        return model.logits(BYTE_IDS)


@pytest.mark.parametrize(
    ("layers", "ollamas", "meant"),
    [
        (
            26,
            {
                "rope.global.freq_base": 900.0,
                "rope.local.freq_base": 50.0,
                "final_logit_softcapping": 30.0,
            },
            {"rope.freq_base": 900.0, "rope.freq_base_swa": 50.0},
        ),
        (34, {"vision.block_count": 1}, {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0}),
    ],
    ids=["1B", "4B"],
)
def test_ollamas_gemma3_runs_as_in_its_engine(layers, ollamas, meant, tmp_path):
    epsilon = "attention.layer_norm_rms_epsilon"
    theirs = tiny_gemma(layers=layers, settings=ollamas | {epsilon: None}, **SIZES)
    usual = tiny_gemma(layers=layers, settings=meant | {epsilon: 1e-6}, **SIZES)

    actual = logits(written(theirs.with_tensors(TOWER), tmp_path / "ollama.gguf"))

    assert (actual == logits(written(usual, tmp_path / "usual.gguf"))).all()


def test_ollamas_gemma3_puts_no_space_before_a_text(tmp_path):
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1],
        "tokenizer.ggml.scores": [0.0] * 5,
    }
    model = tiny_gemma(settings={"mm.tokens_per_image": 256})
    bare = {key: None for key in model.metadata if key.startswith("tokenizer.")}
    path = written(model, tmp_path / "ollama.gguf", bare | vocabulary)

    assert inferloom.load_tokenizer(path).encode("a") == [1, 4]


def test_a_character_map_in_base64_is_decoded(tmp_path):
    key, data = "tokenizer.ggml.precompiled_charsmap", bytes(range(200))
    letters = list(base64.b64encode(data).decode())
    path = written(tiny_llama(vocabulary=True), tmp_path / "ollama.gguf", {key: letters})

    assert bytes(opened(path).vocabulary.metadata[key]) == data


@pytest.mark.parametrize("role", ["padding", "bos", "eos"])
def test_a_special_token_past_the_vocabulary_is_left_out_with_a_warning(role, tmp_path, caplog):
    key = f"tokenizer.ggml.{role}_token_id"
    model = tiny_llama(vocabulary=True)
    path = written(model, tmp_path / "model.gguf", {key: BYTE_VOCABULARY_SIZE})

    assert np.allclose(logits(path), logits(model))
    assert caplog.text.count(key) == 1


@pytest.mark.parametrize(("token_type", "kept"), [(3, 0), (1, 1)])
def test_convert_drops_a_token_without_a_row_unless_text_can_make_it(token_type, kept, tmp_path):
    model = tiny_llama(vocabulary=True)
    added = {"tokenizer.ggml.tokens": "<image>", "tokenizer.ggml.token_type": token_type}
    longer = {key: [*model.metadata[key], value] for key, value in added.items()}

    cli.run("convert", written(model, tmp_path / "in.gguf", longer), tmp_path / "out.gguf")

    for key in added:
        assert len(opened(tmp_path / "out.gguf").metadata[key]) == BYTE_VOCABULARY_SIZE + kept


def test_ollamas_ministral_runs_as_llama_cpps_does(tmp_path):
    def ministral(settings):
        yarn = {"type": "yarn", "factor": 16.0, "original_context_length": 16}
        settings |= {f"rope.scaling.{key}": value for key, value in yarn.items()}
        return tiny_llama(architecture="mistral3", vocabulary=True, settings=settings)

    theirs = ministral(
        {
            "rope.scaling.beta_fast": 2.0,
            "rope.scaling.beta_slow": 0.1,
            "rope.scaling.mscale_all_dim": 1.0,
            "rope.scaling_beta": 0.5,
        }
    )
    usual = ministral(
        {
            "rope.scaling.yarn_beta_fast": 2.0,
            "rope.scaling.yarn_beta_slow": 0.1,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.5,
        }
    )
    pre = "tokenizer.ggml.pre"
    path = written(theirs.with_tensors(TOWER), tmp_path / "ollama.gguf", {pre: "default"})

    assert (logits(path) == logits(usual)).all()
    assert opened(path).vocabulary.metadata[pre] == "tekken"


def test_a_vision_tower_inside_qwen3vls_file_is_left_out(tmp_path):
    model = tiny_llama(architecture="qwen3vl", vocabulary=True)
    path = written(model.with_tensors(TOWER), tmp_path / "ollama.gguf")

    assert (logits(path) == logits(model)).all()
    assert list(opened(path).config.get("rope.dimension_sections")) == [24, 20, 20, 0]


def gpt_oss(architecture, **settings):
    yarn = {"rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 32}
    settings |= yarn | {"attention.sliding_window": 9}
    model = tiny_llama(architecture=architecture, experts=3, vocabulary=True, settings=settings)
    sinks = Tensor.from_array("", [0.5, 2, -1, 1])
    return model.with_tensors({f"blk.{layer}.attn_sinks": sinks for layer in range(2)})


def renamed(model, old, new):
    tensors = {name.replace(old, new): tensor for name, tensor in model.tensors.items()}
    return attrs.evolve(model, tensors=tensors)


def test_ollamas_gemma4_runs_as_llama_cpps_does(tmp_path):
    model = tiny_gemma4(experts=4, vocabulary_size=128)
    scale = "blk.1.ffn_down_exps.scale"
    changes = {scale: None, "blk.1.ffn_gate_inp.per_expert_scale": model.tensors[scale]}
    changes |= TOWER | {"a.blk.0.attn_q.weight": TOWER["mm.norm.weight"]}
    keys = {"model": "llama", "pre": "gemma4", "bos_token_id": 0, "merges": ["b c", "a b"]}
    keys["tokens"] = ["<bos>", "a", "b", "c", "ab", "bc"]
    vocabulary = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}

    path = written(model.with_tensors(changes), tmp_path / "ollama.gguf", vocabulary)

    np.testing.assert_array_equal(logits(path), logits(model))
    assert inferloom.load_tokenizer(path).encode("abc") == [0, 1, 5]


def test_ollamas_glm_flash_runs_as_llama_cpps_does(tmp_path):
    model = tiny_latent("deepseek2", vocabulary=True)
    keys = {key.replace("deepseek2.", "glm4moelite."): v for key, v in model.metadata.items()}
    for size in ("glm4moelite.attention.key_length", "glm4moelite.attention.value_length"):
        keys[size], keys[f"{size}_mla"] = keys[f"{size}_mla"], keys[size]
    keys["general.architecture"] = "glm4moelite"
    keys["tokenizer.ggml.tokens"][259:261] = ["<|user|>", "<|observation|>"]

    path = written(attrs.evolve(model, metadata=keys), tmp_path / "ollama.gguf")

    np.testing.assert_array_equal(logits(path), logits(model))
    assert inferloom.load_tokenizer(path).end_tokens == {257, 259, 260}


def test_ollamas_gpt_oss_runs_as_llama_cpps_does(tmp_path):
    theirs = renamed(gpt_oss("gptoss"), "attn_output", "attn_out")
    usual = gpt_oss("gpt-oss", **{"rope.scaling.type": "yarn"})
    usual = renamed(renamed(usual, "ffn_norm", "post_attention_norm"), "sinks", "sinks.weight")
    pre = "tokenizer.ggml.pre"

    path = written(theirs, tmp_path / "ollama.gguf", {pre: "default"})

    assert (logits(path) == logits(written(usual, tmp_path / "usual.gguf"))).all()
    assert opened(path).tensors.keys() == usual.tensors.keys()
    assert opened(path).vocabulary.metadata[pre] == "gpt-4o"
    assert opened(path).config.get("expert_feed_forward_length") == 96


def test_ollamas_early_gpt_oss_is_refused(tmp_path):
    early = renamed(gpt_oss("gptoss"), "ffn_gate_exps", "ffn_gate_up_exps")
    with pytest.raises(inferloom.UnsupportedModel, match="early layout"):
        opened(written(early, tmp_path / "ollama.gguf"))
