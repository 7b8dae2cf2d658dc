"""Random Jina models in every stored layout, beside llama.cpp on the split one."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom import Tensor
from inferloom.errors import UnsupportedModel
from support import references
from support.references import BACKENDS, cosines, edit_json, llama_cpp_embeddings, load
from support.tiny_models import BOS, EOS, tiny_bert, write_gguf

pytestmark = pytest.mark.reference

TEXTS = ["tea", references.BYTE_TEXT, " ".join(str(number**3) for number in range(110))]
IDS = [[BOS, *text.encode(), EOS] for text in TEXTS]

SHARED_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_q_norm": "attention.self.layer_norm_q",
    "attn_k_norm": "attention.self.layer_norm_k",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "attn_norm_2": "layer_norm_1",
}
TEXT_NAMES = {
    "ffn_up": "mlp.gated_layers",
    "ffn_down": "mlp.wo",
    "layer_output_norm": "mlp.layernorm",
}
CODE_NAMES = {
    "ffn_up": "mlp.up_gated_layer",
    "ffn_down": "mlp.down_layer",
    "layer_output_norm": "layer_norm_2",
}
FOLDER_NAMES = {
    "plain": TEXT_NAMES,
    "q/k norms": TEXT_NAMES,
    "code": CODE_NAMES,
    "ungated": CODE_NAMES | {"ffn_up": "mlp.up_layer"},
}


def split_model(variant):
    """Twelve heads, so that the slopes beyond a power of two are used."""
    kind = "en" if variant == "plain" else "code"
    model = tiny_bert(jina=kind, width=96, heads=12, context=8192, vocabulary=True)
    absent = {"q/k norms": ".attn_norm_2.", "ungated": ".ffn_gate."}.get(variant)
    return model.with_tensors({name: None for name in model.tensors if absent and absent in name})


def fused(model, variant):
    changes = {}
    for gate in (name for name in model.tensors if "ffn_gate" in name):
        up = gate.replace("gate", "up")
        order = (up, gate) if variant == "code" else (gate, up)
        rows = np.concatenate([model.tensors[name].to_numpy() for name in order])
        changes |= {gate: None, up: Tensor.from_array(up, rows)}
    return model.with_tensors(changes)


def write_folder(folder, variant):
    from safetensors.numpy import save_file

    names = SHARED_NAMES | FOLDER_NAMES[variant]
    arrays = {"pooler.dense.weight": np.ones((96, 96), np.float32)}
    for name, tensor in fused(split_model(variant), variant).tensors.items():
        layer, stem, suffix = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(\w+)", name).groups()
        prefix = f"encoder.layer.{layer}." if layer else ""
        arrays[f"{prefix}{names[stem]}.{suffix}"] = tensor.to_numpy()
    folder.mkdir()
    save_file(arrays, folder / "model.safetensors")
    config = {
        "model_type": "bert",
        "architectures": ["JinaBertForMaskedLM"],
        "position_embedding_type": "alibi",
        "feed_forward_type": "original" if variant == "ungated" else "geglu",
        "emb_pooler": "mean",
        "hidden_size": 96,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("variant", FOLDER_NAMES)
def test_every_layout_matches_llama_cpp(variant, tmp_path):
    assert 512 < len(IDS[-1]) < 1024
    split = write_gguf(split_model(variant), tmp_path / "split.gguf")
    expected = llama_cpp_embeddings(split, TEXTS)
    folder = write_folder(tmp_path / "folder", variant)
    sources = [split, write_gguf(fused(split_model(variant), variant), tmp_path / "fused.gguf")]

    for backend in BACKENDS:
        for source, inputs in [(sources[0], TEXTS), (sources[1], TEXTS), (folder, IDS)]:
            with load(source, backend) as model:
                vectors = model.embed(inputs)
            assert cosines(expected, vectors).min() > 0.9999
            assert_allclose(vectors, expected, atol=5e-4)

    ours = references.converted(folder, tmp_path / "ours.gguf", add_bos=True, add_eos=True)
    assert_allclose(llama_cpp_embeddings(ours, TEXTS), expected, atol=1e-5)


def test_reglu_gates_with_relu(tmp_path):
    folder = write_folder(tmp_path / "folder", "plain")
    edit_json(folder / "config.json", feed_forward_type="reglu")
    relu = {"jina-bert-v2.inferloom.activation": "relu"}
    with (
        load(folder) as reglu,
        load(split_model("plain"), overrides=relu) as expected,
        load(split_model("plain")) as geglu,
    ):
        assert_allclose(reglu.embed(IDS[1]), expected.embed(IDS[1]), atol=1e-6)
        assert abs(reglu.embed(IDS[1]) - geglu.embed(IDS[1])).max() > 1e-3


def test_unknown_feed_forward_is_refused(tmp_path):
    folder = write_folder(tmp_path / "folder", "plain")
    edit_json(folder / "config.json", feed_forward_type="swiglu")
    with pytest.raises(UnsupportedModel, match="feed_forward_type"):
        load(folder)
