import pytest

from inferloom import testing
from support import assets, cli, llama_cpp, references
from support.vocabularies import XLM_ROBERTA

pytestmark = pytest.mark.reference

GPT2_PLUGIN = assets.ROOT / "examples" / "gpt2" / "my_gpt2.py"


@pytest.mark.parametrize(
    "repository",
    [
        assets.T5_SMALL,
        assets.MINILM,
        assets.RERANKER,
        pytest.param(assets.SMOLLM2, marks=pytest.mark.slow),
        pytest.param(assets.FLAN_T5_SMALL, marks=pytest.mark.slow),
        pytest.param(assets.GPT2, marks=pytest.mark.slow),
        pytest.param(assets.MULTILINGUAL_MINILM, marks=pytest.mark.slow),
        pytest.param(XLM_ROBERTA, marks=pytest.mark.slow),
    ],
)
def test_real_models_pass(repository):
    outcome = cli.run("verify", assets.hub_folder(repository), "--json", "--plugin", GPT2_PLUGIN)

    passed = {record["check"] for record in outcome.records if record["passed"]}
    assert passed >= {"ops", "tokenizer", "batching", "backend cpu", "backend torch"}


def test_a_gguf_file_needs_its_reference_and_its_full_precision():
    quantized = llama_cpp.gguf(assets.SMOLLM2, "Q4_0")

    assert "--reference" in cli.refusal("verify", quantized)
    folder = assets.hub_folder(assets.SMOLLM2)
    assert "is quantized" in cli.refusal("verify", quantized, "--reference", folder)


@pytest.mark.parametrize("weight_type", ["F16", "BF16"])
def test_a_16_bit_file_passes_beside_its_float32_folder_and_no_other(tmp_path, weight_type):
    folder, other, path = tmp_path / "folder", tmp_path / "other", tmp_path / "model.gguf"
    references.random_bert(folder)
    references.random_bert(other, hidden_act="gelu_new")
    cli.run("convert", folder, path, "--quantize", weight_type)
    weights = (folder / "model.safetensors").read_bytes()

    assert next(testing.findings(path, reference=folder)).passed
    assert (folder / "model.safetensors").read_bytes() == weights  # transformers maps this file
    assert "gelu_erf after blk.0.ffn_up" in next(testing.findings(path, reference=other)).detail


def test_a_reranker_with_one_segment_and_a_sigmoid_passes(tmp_path):
    settings = {"num_labels": 1, "type_vocab_size": 1, "pad_token_id": 0}
    references.random_bert(tmp_path, "XLMRobertaForSequenceClassification", **settings)
    sigmoid = {"activation_fn": "torch.nn.modules.activation.Sigmoid"}
    references.edit_json(tmp_path / "config.json", sentence_transformers=sigmoid)

    first = next(testing.findings(tmp_path))

    assert (first.check, first.passed) == ("ops", True), first.detail


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 2, "n_positions": 64, "vocab_size": 101}
    references.random_model("GPT2LMHeadModel", folder, **sizes)
    return folder


FAULTS = {
    "activation": ("g.gelu_tanh(", "g.gelu_erf(", "gelu_erf after blk.0.ffn_up"),
    "norm": ('g.layer_norm(x, w["ffn_norm"]', 'g.rms_norm(x, w["ffn_norm"]', "norm blk.0.ffn_norm"),
    "scale": ("kv_heads=heads,", "kv_heads=heads, scale=1.0,", "attention after blk.0.attn_qkv"),
    "order": ("q, k, v = g.split", "k, q, v = g.split", "attention after blk.0.attn_qkv"),
    "transpose": (
        'name.startswith("blk.")',
        'name.startswith("blk.") and name != "blk.2.attn_output.weight"',
        "linear blk.2.attn_output",
    ),
    "epsilon": ('w["output_norm"], eps', 'w["output_norm"], 0.5', "layer_norm output_norm"),
    "residual": ("x = x + g.linear(g.att", "x = h + g.linear(g.att", "add after blk.0.attn_output"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("weights", ["tiny", pytest.param("real", marks=pytest.mark.slow)])
def test_a_planted_fault_is_traced_to_its_op(tiny_gpt2, tmp_path, weights, fault):
    right, wrong, culprit = FAULTS[fault]
    source = GPT2_PLUGIN.read_text()
    assert source.count(right) == 1
    (plugin := tmp_path / "faulty.py").write_text(source.replace(right, wrong))
    folder = tiny_gpt2 if weights == "tiny" else assets.hub_folder(assets.GPT2)

    with pytest.raises(AssertionError, match=rf"ops: The first op that differs is \w*{culprit}:"):
        testing.verify(folder, plugins=[plugin])


def test_the_sound_example_passes_and_a_failure_exits_with_1(tiny_gpt2, tmp_path):
    testing.verify(tiny_gpt2, plugins=[GPT2_PLUGIN])
    right, wrong, culprit = FAULTS["activation"]
    (plugin := tmp_path / "faulty.py").write_text(GPT2_PLUGIN.read_text().replace(right, wrong))

    outcome = cli.run("verify", "-m", tiny_gpt2, "--plugin", plugin, code=1)

    assert outcome.out.startswith("FAILED") and culprit in outcome.out
    assert "failed these checks: ops" in outcome.err
