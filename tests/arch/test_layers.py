"""Families written as an outsider would on `inferloom_layers`."""

import types
from functools import partial

import pytest
from numpy.testing import assert_allclose

import inferloom
from inferloom import Outputs
from inferloom.errors import PluginError, UnsupportedModel
from inferloom_layers import (
    decoder,
    decoder_outputs,
    gated_feed_forward,
    project_qkv,
    read_attention,
    read_layers,
    read_rope,
    self_attention,
    translate_decoder,
    translate_rope,
    translate_window,
    with_embedding_settings,
)
from support import references
from support.references import BACKENDS, BYTE_IDS, load, load_exact
from support.tiny_models import BYTE_VOCABULARY_SIZE, tiny_llama

GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def plugin(name, build, from_huggingface=None):
    @inferloom.hookimpl
    def inferloom_architectures():
        return [
            inferloom.Architecture(
                name=name, model_types=(name,), build=build, from_huggingface=from_huggingface
            )
        ]

    module = types.ModuleType(f"my_{name}")
    module.inferloom_architectures = inferloom_architectures
    return module


def assert_matches_transformers(family, build, translate, folder, **settings):
    """Check the folder, and the GGUF made of it, on both backends."""
    reference = references.random_model(f"{family}ForCausalLM", folder, **GEOMETRY | settings)
    expected = references.forward(reference, BYTE_IDS)
    plugins = [plugin(reference.config.model_type, build, translate)]
    for source in (folder, references.converted(folder, folder / "model.gguf", plugins)):
        for backend in BACKENDS:
            with load_exact(source, backend, plugins=plugins) as model:
                assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)


@pytest.mark.reference
def test_replacing_only_the_feed_forward_gives_arcee(tmp_path):
    def squared_relu(g, x, layer):
        h = g.relu(g.linear(x, layer.weights["ffn_up"]))
        return g.linear(h * h, layer.weights["ffn_down"])

    build = partial(decoder, feed_forward=squared_relu)
    translate = partial(translate_decoder, architecture="arcee", activations=["relu2"])
    assert_matches_transformers("Arcee", build, translate, tmp_path)


@pytest.mark.reference
def test_replacing_only_the_mixer_gives_smollm3(tmp_path):
    def mixer(g, x, layer):
        has_rope = layer.config.numbers("rope_layers")[layer.index]
        attention = read_attention(layer)
        q, k, v = project_qkv(g, x, layer, attention)
        if has_rope:
            rope = read_rope(g, layer, attention, "adjacent")
            q, k = g.rope(q, rope), g.rope(k, rope)
        return g.linear(g.attention(q, k, v, attention), layer.weights["attn_output"])

    def translate(checkpoint):
        settings = {"rope_layers": checkpoint.config.numbers("no_rope_layers")}
        return translate_decoder(checkpoint, "smollm3", settings=settings)

    build = partial(decoder, mixer=mixer)
    assert_matches_transformers("SmolLM3", build, translate, tmp_path, no_rope_layers=[1, 0, 1])


@pytest.mark.reference
def test_scales_alone_give_granite(tmp_path):
    build = partial(
        decoder,
        mixer=partial(self_attention, scale=0.1),
        embedding_scale=5.0,
        residual_scale=0.4,
        logit_scale=1 / 3,
    )
    multipliers = {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 5.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 3.0,
    }
    translate = partial(translate_decoder, architecture="granite")
    assert_matches_transformers("Granite", build, translate, tmp_path, **multipliers)


@pytest.mark.reference
def test_layer_norms_and_interleaving_a_part_of_each_head_give_stablelm(tmp_path):
    def translate(checkpoint):
        settings = {"attention.layer_norm_epsilon": checkpoint.config.number("layer_norm_eps")}
        return translate_decoder(checkpoint, "stablelm", settings=settings, partial_rotary=True)

    build = partial(decoder, norm="layer")
    assert_matches_transformers("StableLm", build, translate, tmp_path, partial_rotary_factor=0.5)


@pytest.mark.reference
def test_a_loop_of_ones_own_gives_olmo2(tmp_path):
    def build(g, w, c):
        x = g.lookup(g.tokens, w["token_embd"])
        for layer in read_layers(w, c):
            x = x + layer.norm(self_attention(g, x, layer), "post_attention_norm")
            x = x + layer.norm(gated_feed_forward(g, x, layer), "post_ffw_norm")
        states = g.rms_norm(x, w["output_norm"], c.number("attention.layer_norm_rms_epsilon"))
        return decoder_outputs(g, states, w, c)

    layer_names = {
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    translate = partial(translate_decoder, architecture="olmo2", layer_names=layer_names)
    assert_matches_transformers("Olmo2", build, translate, tmp_path)


@pytest.mark.reference
def test_the_blocks_serve_a_pre_norm_encoder_like_modernbert(tmp_path):
    def build(g, w, c):
        eps = c.number("attention.layer_norm_epsilon")
        x = g.layer_norm(g.lookup(g.tokens, w["token_embd"]), w["token_embd_norm"], eps)
        for layer in read_layers(w, c, norm="layer"):
            h = layer.norm(x, "attn_norm") if layer.index else x
            x = x + self_attention(g, h, layer, rope="halves", kind="bidirectional")
            x = x + gated_feed_forward(g, layer.norm(x, "mlp_norm"), layer, activation="gelu_erf")
        states = g.layer_norm(x, w["output_norm"], eps)
        outputs = Outputs(context_length=c.integer("context_length"), states=states)
        return with_embedding_settings(outputs, w, c)

    def translate(checkpoint):
        c = checkpoint.config
        rope, rope_tensors = translate_rope(c, 16)
        settings = {
            "context_length": 512,
            "embedding_length": 128,
            "block_count": 3,
            "attention.head_count": 8,
            "attention.layer_norm_epsilon": c.number("norm_eps"),
            **translate_window(c, default=c.integer("local_attention") // 2 + 1),
            **rope,
        }
        names = {
            r"embeddings\.tok_embeddings": "token_embd",
            r"embeddings\.norm": "token_embd_norm",
            "final_norm": "output_norm",
            r"layers\.(\d+)\.(attn_norm|mlp_norm)": r"blk.\1.\2",
            r"layers\.(\d+)\.attn\.Wqkv": r"blk.\1.attn_qkv",
            r"layers\.(\d+)\.attn\.Wo": r"blk.\1.attn_output",
            r"layers\.(\d+)\.mlp\.Wi": r"blk.\1.ffn_up",
            r"layers\.(\d+)\.mlp\.Wo": r"blk.\1.ffn_down",
        }
        return checkpoint.translate("modernbert", settings=settings, names=names).with_tensors(
            rope_tensors
        )

    own = {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}
    reference = references.random_model("ModernBertModel", tmp_path, **GEOMETRY | own)
    expected = references.forward(reference, BYTE_IDS)
    with load(tmp_path, plugins=[plugin("modernbert", build, translate)]) as model:
        assert_allclose(model.token_states(BYTE_IDS), expected, atol=1e-3)


def test_a_mixer_that_is_not_attention_needs_none_of_its_settings():
    def mixer(g, x, layer):
        return g.linear(x, layer.weights["attn_output"])

    checkpoint = tiny_llama(architecture="mine", settings={"attention.head_count": 0})
    unused = [name for name in checkpoint.tensors if name.split(".")[-2][-2:] in ("_q", "_k", "_v")]
    plugins = [plugin("mine", partial(decoder, mixer=mixer))]
    with load(checkpoint.with_tensors(dict.fromkeys(unused)), plugins=plugins) as model:
        assert_allclose(model.logits([5, 7])[1], model.logits([7])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({}, [7, 7, 7, 7]),
        ({"inferloom.window_layers": [1, 2]}, [None, 7, 7, None]),
        ({"attention.sliding_window_pattern": 3}, [7, 7, None, 7]),
        ({"attention.sliding_window_pattern": [False, True, True, False]}, [None, 7, 7, None]),
        ({"attention.sliding_window": 0, "attention.sliding_window_pattern": 3}, [None] * 4),
    ],
    ids=str,
)
def test_each_stored_form_gives_the_layers_their_windows(keys, windows):
    checkpoint = tiny_llama(layers=4, settings={"attention.sliding_window": 7, **keys})
    layers = read_layers(inferloom.Weights(checkpoint), checkpoint.config)
    assert [read_attention(layer).window for layer in layers] == windows


def test_experts_are_refused_unless_the_family_brings_a_feed_forward():
    with pytest.raises(UnsupportedModel, match="expert_count"):
        load(tiny_llama(architecture="qwen2", settings={"expert_count": 8}))
    plugins = [plugin("mine", partial(decoder, feed_forward=partial(gated_feed_forward)))]
    with load(
        tiny_llama(architecture="mine", settings={"expert_count": 8}), plugins=plugins
    ) as model:
        assert "generate" in model.info.jobs


def test_unknown_kind_of_norm_is_refused():
    with pytest.raises(PluginError, match="norm= must be 'rms' or 'layer', not 'RMS'"):
        load(
            tiny_llama(architecture="mine"), plugins=[plugin("mine", partial(decoder, norm="RMS"))]
        )


def folder_with(*tensor_names):
    tensors = {name: inferloom.Tensor.from_array(name, [1.0] * 16) for name in tensor_names}
    return inferloom.Checkpoint(source="folder", metadata=GEOMETRY, tensors=tensors)


def test_a_familys_names_win_over_the_usual_ones():
    view = translate_decoder(
        folder_with("model.norm.weight", "model.layers.2.input_layernorm.weight", "mtp.scale"),
        "mine",
        names={r"model\.norm": "token_embd_norm"},
        layer_names={"input_layernorm": "operator_norm"},
        ignore=[r"mtp\..*"],
    )
    assert list(view.tensors) == ["token_embd_norm.weight", "blk.2.operator_norm.weight"]


def test_fused_queries_and_keys_are_not_left_in_the_wrong_order():
    folder = folder_with("model.layers.0.self_attn.qkv_proj.weight")
    with pytest.raises(PluginError, match="interleave=False"):
        translate_decoder(folder, "mine", layer_names={"self_attn.qkv_proj": "attn_qkv"})
