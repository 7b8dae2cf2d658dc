import itertools
import shutil
import subprocess
import sys

import pytest

from inferloom import testing
from inferloom.errors import InvalidInput
from support import assets, cli, llama_cpp, references
from support.vocabularies import XLM_ROBERTA

pytestmark = pytest.mark.reference

GPT2_PLUGIN = assets.ROOT / "examples" / "gpt2" / "my_gpt2.py"
MODERNBERT_PLUGIN = assets.ROOT / "tests" / "support" / "modernbert.py"


def edited(plugin, folder, *changes):
    """A copy of a plugin's file with each (old, new) pair of texts replaced."""
    source = plugin.read_text()
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (path := folder / "edited.py").write_text(source)
    return path


def ops_and_outputs(source, **options):
    ops, outputs = itertools.islice(testing.findings(source, **options), 2)
    assert (ops.check, outputs.check) == ("ops", "outputs")
    return ops, outputs


def test_importing_the_conformance_suite_loads_nothing_of_verify():
    code = "import sys, inferloom.testing; print(*sys.modules)"

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    modules = set(done.stdout.split())
    assert "inferloom.testing" in modules
    assert not modules & {"inferloom_verify", "transformers", "torch"}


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
    assert passed >= {"ops", "outputs", "tokenizer", "batching", "backend cpu", "backend torch"}


def test_a_gguf_file_needs_its_reference_and_its_full_precision():
    quantized = llama_cpp.gguf(assets.SMOLLM2, "Q4_0")

    assert "with --reference." in cli.refusal("verify", quantized)
    with pytest.raises(InvalidInput, match=r"with reference=\.$"):
        testing.verify(quantized)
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
    plugin = edited(GPT2_PLUGIN, tmp_path, (right, wrong))
    folder = tiny_gpt2 if weights == "tiny" else assets.hub_folder(assets.GPT2)

    with pytest.raises(AssertionError, match=rf"ops: The first op that differs is \w*{culprit}:"):
        testing.verify(folder, plugins=[plugin])


def test_the_sound_example_passes_and_a_failure_exits_with_1(tiny_gpt2, tmp_path):
    testing.verify(tiny_gpt2, plugins=[GPT2_PLUGIN])
    right, wrong, culprit = FAULTS["activation"]
    plugin = edited(GPT2_PLUGIN, tmp_path, (right, wrong))

    outcome = cli.run("verify", "-m", tiny_gpt2, "--plugin", plugin, code=1)

    assert outcome.out.startswith("FAILED") and culprit in outcome.out
    assert "failed these checks: ops" in outcome.err


@pytest.mark.parametrize(("fault", "agree"), [("activation", True), ("scale", False)])
def test_the_logits_are_reported_even_when_an_op_differs(tiny_gpt2, tmp_path, fault, agree):
    plugin = edited(GPT2_PLUGIN, tmp_path, FAULTS[fault][:2])

    ops, outputs = ops_and_outputs(tiny_gpt2, plugins=[plugin])

    assert (ops.passed, outputs.passed) == (False, agree)
    assert outputs.detail.startswith("The logits agree" if agree else "The logits differ")


FEED_FORWARD = 'x + g.linear(g.gelu_tanh(g.linear(h, w["ffn_up"])), w["ffn_down"])'
# Other ways to compute the same, through values that transformers never forms.
DETOURS = {
    "keys in the cache": ("g.attention(q, k, v,", "g.attention(q * 4.0, k * 0.25, v,"),
    "terms of a sum": (
        f"return {FEED_FORWARD}",
        f"y = {FEED_FORWARD.removeprefix('x + ')}\n    return x + y * 0.75 + y * 0.25",
    ),
    "before the activation": ('g.linear(h, w["ffn_up"])', 'g.linear(h, w["ffn_up"]) * 8.0 * 0.125'),
}


@pytest.mark.parametrize("detour", DETOURS)
def test_a_value_that_the_reference_lacks_passes_with_a_note(tiny_gpt2, tmp_path, detour):
    plugin = edited(GPT2_PLUGIN, tmp_path, DETOURS[detour])

    ops, outputs = ops_and_outputs(tiny_gpt2, plugins=[plugin])

    assert ops.passed and outputs.passed, ops.detail
    assert "never forms" in ops.detail and "such as affine after blk.0." in ops.detail


@pytest.mark.parametrize("detour", DETOURS)
@pytest.mark.parametrize("fault", ["activation", "transpose", "epsilon"])
def test_a_value_that_the_reference_lacks_takes_no_blame(tiny_gpt2, tmp_path, detour, fault):
    right, wrong, culprit = FAULTS[fault]
    plugin = edited(GPT2_PLUGIN, tmp_path, DETOURS[detour], (right, wrong))

    ops, _ = ops_and_outputs(tiny_gpt2, plugins=[plugin])

    assert not ops.passed and f"differs is {culprit}:" in ops.detail


def test_a_wrong_op_is_blamed_when_it_reads_a_value_that_the_reference_lacks(tiny_gpt2, tmp_path):
    # Scaling a layer norm's input changes nothing if its epsilon is scaled by the square.
    wrong = ('g.layer_norm(x, w["ffn_norm"], eps)', 'g.layer_norm(x * 0.01, w["ffn_norm"], 1e-6)')
    right = (wrong[0], wrong[1].replace("1e-6", "eps * 1e-4"))

    passing, _ = ops_and_outputs(tiny_gpt2, plugins=[edited(GPT2_PLUGIN, tmp_path, right)])
    failing, _ = ops_and_outputs(tiny_gpt2, plugins=[edited(GPT2_PLUGIN, tmp_path, wrong)])

    assert passing.passed, passing.detail
    assert "differs is layer_norm blk.0.ffn_norm:" in failing.detail


def test_a_wrong_term_fails_although_its_sum_is_within_rounding(tmp_path):
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": 101}
    model = references.random_model("GPT2LMHeadModel", tmp_path, **sizes)
    for parameter in model.transformer.h[0].mlp.c_proj.parameters():
        parameter.data *= 1e-4
    model.save_pretrained(tmp_path)
    plugin = edited(GPT2_PLUGIN, tmp_path, (FEED_FORWARD, FEED_FORWARD + " * 1.01"))

    ops, outputs = ops_and_outputs(tmp_path, plugins=[plugin])

    assert outputs.passed
    assert not ops.passed and "differs is affine after blk.0.ffn_down:" in ops.detail


@pytest.fixture(scope="module", params=["ModernBertModel", "ModernBertForSequenceClassification"])
def tiny_modernbert(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modernbert")
    settings = {"local_attention": 128, "max_position_embeddings": 512, "num_labels": 1}
    marks = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    references.random_bert(folder, request.param, **settings, **marks)
    return folder


def test_a_right_window_passes(tiny_modernbert):
    found = list(testing.findings(tiny_modernbert, plugins=[MODERNBERT_PLUGIN]))

    assert [each.check for each in found[:4]] == ["ops", "outputs", "tokenizer", "batching"]
    assert all(each.passed for each in found[:4]), found
    assert "never forms" not in found[0].detail


@pytest.mark.parametrize("window", [128, 64, 66, 400, 512, None])
def test_a_wrong_window_is_traced_to_its_attention(tiny_modernbert, tmp_path, window):
    plugin = edited(MODERNBERT_PLUGIN, tmp_path, ("window=window if", f"window={window} if"))

    ops, outputs = ops_and_outputs(tiny_modernbert, plugins=[plugin])

    # With one key too many, the reranker's one score moves by only 2e-4.
    assert outputs.passed == (window == 66 and "relevance" in outputs.detail), outputs.detail
    assert not ops.passed and "differs is attention after blk.1.attn_qkv:" in ops.detail
    assert f"It has window={window}; " in ops.detail and "have window=65." in ops.detail


def test_a_value_that_the_reference_lacks_takes_no_blame_for_a_window(tiny_modernbert, tmp_path):
    detour = (
        "g.rope(q, rope), g.rope(k, rope)",
        "g.rope(q, rope) * 1.1, g.rope(k, rope) * (1/1.1)",
    )
    plugin = edited(MODERNBERT_PLUGIN, tmp_path, detour, ("// 2 + 1", "// 2"))

    ops, _ = ops_and_outputs(tiny_modernbert, plugins=[plugin])

    assert "differs is attention after blk.1.attn_qkv:" in ops.detail


def random_decoder(folder, window, family="Mistral"):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 101}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    lengths = {"sliding_window": window, "max_position_embeddings": 32768}
    return references.random_model(f"{family}ForCausalLM", folder, **sizes, **heads, **lengths)


def with_window(folder, window):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    references.edit_json(copy / "config.json", sliding_window=window)
    return copy


@pytest.mark.parametrize(
    ("family", "window"),
    [("Mistral", 7), ("Mistral", 600), ("Mistral", 4096), ("Gemma2", 300), ("Gemma3", 300)],
)
def test_a_decoder_runs_past_its_window(tmp_path, family, window):
    random_decoder(tmp_path, window, family)

    ops, outputs = ops_and_outputs(tmp_path)

    assert ops.passed and outputs.passed, (ops.detail, outputs.detail)
    assert f"over 23 and {(window + 23) | 1:,} tokens" in ops.detail


@pytest.mark.parametrize("window", [599, 601, 20_000, None])
def test_a_decoder_with_a_wrong_window_fails(tmp_path, window):
    random_decoder(folder := tmp_path / "right", 600)

    ops, outputs = ops_and_outputs(with_window(folder, window), reference=folder)

    assert (ops.passed, outputs.passed) == (False, False), outputs.detail
    assert "differs is attention after blk.0.attn_q:" in ops.detail
    assert f"It has window={window}; " in ops.detail and "have window=600." in ops.detail


def test_an_encoder_decoder_runs_past_a_window_in_the_references_settings(tmp_path):
    sizes = {"d_model": 48, "d_kv": 32, "d_ff": 40, "num_layers": 2, "num_heads": 2}
    settings = {"vocab_size": 101, "decoder_start_token_id": 0, "sliding_window": 200}
    references.random_model("T5ForConditionalGeneration", tmp_path, **sizes, **settings)

    ops, outputs = ops_and_outputs(tmp_path)

    assert ops.passed and outputs.passed, (ops.detail, outputs.detail)
    assert "over 23 and 223 tokens" in ops.detail


def test_a_window_that_the_reference_lacks_fails(tmp_path):
    random_decoder(folder := tmp_path / "right", None)

    ops, _ = ops_and_outputs(with_window(folder, 100), reference=folder)

    assert "differs is attention after blk.0.attn_q:" in ops.detail
    assert "It has window=100." in ops.detail


def test_a_wrong_window_fails_even_if_it_changes_no_result(tmp_path):
    model = random_decoder(folder := tmp_path / "right", 100)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data.zero_()
    model.save_pretrained(folder)

    ops, outputs = ops_and_outputs(with_window(folder, 101), reference=folder)

    assert outputs.passed
    assert not ops.passed and "It has window=101; " in ops.detail


@pytest.mark.parametrize(("window", "is_reported"), [(20_000, True), (32768, False)])
def test_a_window_out_of_reach_is_reported_unless_it_hides_nothing(tmp_path, window, is_reported):
    random_decoder(tmp_path, window)

    ops, _, third = itertools.islice(testing.findings(tmp_path), 3)

    assert ops.passed and "over 23 tokens" in ops.detail
    assert (third.check, third.passed) == ("window" if is_reported else "tokenizer", None)
    assert ("20,000 tokens is too long to be reached" in third.detail) == is_reported
