"""Real weights of a mixture of experts."""

import pytest

from support import assets, cli, llama_cpp, real_decoders
from support.assets import GRANITE_MOE
from support.gguf_files import opened
from support.references import assert_same_distributions, load, load_exact, on_both_backends

pytestmark = [pytest.mark.reference, pytest.mark.slow]


@on_both_backends
@pytest.mark.parametrize("source", [assets.hub_folder, llama_cpp.gguf], ids=["folder", "gguf"])
def test_logits_and_greedy_tokens_match_transformers(source, backend):
    expected = real_decoders.expected(GRANITE_MOE)
    with load(source(GRANITE_MOE), backend) as model:
        assert_same_distributions(expected.logits, model.logits(expected.ids))
    # One of the greedy tokens leads by only 0.002, which an f16 cache may round away.
    with load_exact(source(GRANITE_MOE), backend) as model:
        expected.check(model)


def test_verify_passes():
    outcome = cli.run("verify", assets.hub_folder(GRANITE_MOE), "--json")

    passed = {record["check"] for record in outcome.records if record["passed"]}
    assert passed >= {"ops", "outputs", "tokenizer", "batching", "backend cpu", "backend torch"}


def test_llama_cpp_gives_transformers_greedy_text_from_what_convert_writes(tmp_path):
    expected = real_decoders.expected(GRANITE_MOE)
    cli.run("convert", assets.hub_folder(GRANITE_MOE), path := tmp_path / "model.gguf")
    with load(path) as model:
        prompt, text = (model.tokenizer.decode(ids) for ids in (expected.prompt, expected.greedy))

    flags = ["-n", real_decoders.GREEDY_TOKENS, "--temp", 0, "-c", 256, "-t", 1, "-no-cnv"]
    done = llama_cpp.run("llama-completion", "-m", path, "-p", prompt, *flags)

    assert done.stdout.strip() == (prompt + text).strip()


def test_q4_k_m_gives_each_tensor_llama_quantizes_type():
    ours = opened(assets.hub_folder(GRANITE_MOE), quantize="Q4_K_M").tensors
    theirs = opened(llama_cpp.gguf(GRANITE_MOE, "Q4_K_M")).tensors

    assert {name: ours[name].type.name for name in ours} == {
        name: theirs[name].type.name for name in theirs
    }
