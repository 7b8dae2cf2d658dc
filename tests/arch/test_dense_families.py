"""Granite, SmolLM3, Ministral 3, MiniCPM5 and Qwen3-VL's text, beside both references."""

import json

import pytest
from numpy.testing import assert_allclose

from inferloom.errors import ModelFileError, UnsupportedModel
from support import cli, llama_cpp, references
from support.gguf_files import tokenizer_file
from support.references import ALL_BACKENDS, BYTE_IDS, assert_logits, edit_json, load, load_exact
from support.tiny_models import BYTE_VOCABULARY_SIZE

pytestmark = pytest.mark.reference

GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "hidden_size": 72,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GRANITE = GEOMETRY | {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
GRANITE_4 = GRANITE | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "intermediate_size": 38,
    "shared_intermediate_size": 38,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "mamba_n_heads": 6,
}
SMOLLM3 = GEOMETRY | {"num_hidden_layers": 5}
# The text of the tests is over four times as long as this original context.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
}
MINISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
MINISTRAL = GEOMETRY | {"head_dim": 20, "rope_parameters": MINISTRAL_ROPE}
TOWER = {"hidden_size": 16, "intermediate_size": 8}
PIXTRAL = TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}


def mistral3(model_type, text, **settings):
    text_config = {"model_type": model_type, **text}
    settings |= {"text_config": text_config, "vision_config": PIXTRAL}
    return "Mistral3ForConditionalGeneration", settings


def qwen3vl(rope, **settings):
    rope = rope | {"mrope_section": [4, 3, 3], "mrope_interleaved": True}
    text = GEOMETRY | {"head_dim": 20, "rope_parameters": rope}
    tower = TOWER | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0], "patch_size": 2}
    settings |= {"text_config": text, "vision_config": tower | {"out_hidden_size": 72}}
    return "Qwen3VLForConditionalGeneration", settings


IN_LLAMA_CPP = {
    "granite": ("GraniteForCausalLM", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite 4": ("GraniteMoeHybridForCausalLM", GRANITE_4 | {"tie_word_embeddings": True}),
    "smollm3": ("SmolLM3ForCausalLM", SMOLLM3),
    "smollm3 yarn": ("SmolLM3ForCausalLM", SMOLLM3 | {"rope_parameters": YARN}),
    "ministral": mistral3("ministral3", MINISTRAL),
    "ministral alone": (
        "Ministral3ForCausalLM",
        MINISTRAL | {"rope_parameters": MINISTRAL_ROPE | {"mscale_all_dim": 0.5}},
    ),
    "mistral small": mistral3(
        "mistral", GEOMETRY | {"sliding_window": None}, tie_word_embeddings=False
    ),
    "minicpm5": ("LlamaForCausalLM", GEOMETRY | {"head_dim": 20}),
    "qwen3vl": qwen3vl({"rope_type": "default", "rope_theta": 500.0}, tie_word_embeddings=True),
    "qwen3vl yarn": qwen3vl(YARN),
}
BEYOND_LLAMA_CPP = {
    "granite 4 without rope": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_4 | {"position_embedding_type": "nope", "intermediate_size": 50},
    ),
    "smollm3 window": (
        "SmolLM3ForCausalLM",
        SMOLLM3 | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    ),
    "ministral window": ("Ministral3ForCausalLM", MINISTRAL | {"sliding_window": 9}),
}
VARIANTS = IN_LLAMA_CPP | BEYOND_LLAMA_CPP


@pytest.fixture(scope="module")
def save_variant():
    def save(variant, folder):
        class_name, settings = VARIANTS[variant]
        reference = references.random_model(class_name, folder, **settings)
        (folder / "tokenizer.json").write_bytes(tokenizer_file())
        edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        if "layer_types" in settings:  # as the published folders spell them
            edit_json(folder / "config.json", layer_types=settings["layer_types"])
        return references.forward(reference, BYTE_IDS)

    return save


@pytest.fixture
def edited(copied):
    def edit(variant, remove=(), **changes):
        folder = copied(variant)
        edit_json(folder / "config.json", remove, **changes)
        return folder

    return edit


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers(variant, backend, saved, gpu):
    assert_logits(*saved(variant), backend)


def test_llama_cpps_files_match_transformers(saved, gpu):
    paths = llama_cpp.convert_tiny({variant: saved(variant)[0] for variant in IN_LLAMA_CPP})
    for variant, path in paths.items():
        for backend in ALL_BACKENDS:
            assert_logits(path, saved(variant)[1], backend)


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_convert_writes_matches_transformers_here_and_in_llama_cpp(variant, saved, tmp_path):
    folder, expected = saved(variant)
    path = tmp_path / "model.gguf"

    cli.run("convert", folder, path, "-t", 1)

    assert_logits(path, expected, "cpu")
    if variant in IN_LLAMA_CPP:
        assert_allclose(references.llama_cpp_logits(path), expected, atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bits_do_not_depend_on_the_batch(variant, saved):
    references.assert_bits_do_not_depend_on_the_batch(saved(variant)[0])


@pytest.mark.parametrize("context", [16, 17, len(BYTE_IDS)])
def test_ministrals_queries_grow_from_the_first_position_past_its_original_context(context, saved):
    folder, expected = saved("ministral")
    assert_logits(folder, expected[:context], "cpu", ids=BYTE_IDS[:context], context=context)


def test_ministrals_queries_grow_while_it_decodes(saved):
    folder, _ = saved("ministral alone")
    reference = references.pretrained("Ministral3ForCausalLM", folder)
    with load_exact(folder, "cpu") as model:
        result = model.generate(BYTE_IDS[:13], max_tokens=24, temperature=0, ignore_eos=True)
        ends = sorted(model.tokenizer.end_tokens)
    greedy = references.continuation(
        reference, BYTE_IDS[:13], max_new_tokens=24, suppress_tokens=ends
    )
    assert result.tokens == greedy


def test_smollm3_works_out_the_lists_that_its_folder_leaves_out(saved, edited):
    folder = edited("smollm3 window", remove=["no_rope_layers", "layer_types"])
    assert_logits(folder, saved("smollm3 window")[1])


def test_qwen3vls_config_of_transformers_4_means_the_same(saved, edited):
    folder, expected = saved("qwen3vl")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    assert_logits(edited("qwen3vl", text_config=text), expected)


@pytest.mark.parametrize("variant", ["ministral", "qwen3vl"])
def test_verify_passes_a_multimodal_folder(variant, saved):
    cli.run("verify", saved(variant)[0], "-t", 1)


@pytest.mark.parametrize(
    ("variant", "changes", "error"),
    [
        ("granite 4", {"layer_types": ["sliding_attention", "attention"]}, UnsupportedModel),
        ("granite 4", {"position_embedding_type": "alibi"}, UnsupportedModel),
        ("granite 4", {"shared_intermediate_size": 19}, ModelFileError),
        ("smollm3", {"no_rope_layers": [3]}, ModelFileError),
        ("ministral", {"text_config": {"model_type": "mistral4"}}, UnsupportedModel),
        ("ministral alone", {"rope_parameters": YARN}, ModelFileError),
        ("ministral window", {"layer_types": ["sliding_attention"] * 2}, UnsupportedModel),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_named(variant, changes, error, edited):
    with pytest.raises(error, match=next(iter(changes))):
        load(edited(variant, **changes))
