import re
import subprocess

import pytest

from inferloom_perplexity import compare, perplexity
from support import assets, llama_cpp, tiny_models

pytestmark = pytest.mark.reference

# Activations rounded to int8 give SmolLM2 a KL divergence of 0.003 from float32, in both programs,
# and raise its perplexity by as much.
COST_OF_ROUNDING = 1.003


def llama_cpp_rounds_activations():
    """A build with BLAS, such as conda-forge's, multiplies batches in float32."""
    command = [llama_cpp.program("llama-perplexity"), "--list-devices"]
    return "BLAS" not in subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def assert_agrees(model, text, context, chunks, tolerance, factor=1):
    flags = ("-c", context, "-b", context, "--chunks", chunks, "-t", 1, "--no-warmup")
    done = llama_cpp.run("llama-perplexity", "-m", model, "-f", text, *flags)
    final = re.search(r"Final estimate: PPL = (\S+) \+/- (\S+)", done.stdout + done.stderr)

    report = perplexity(model, text, context=context, chunks=chunks, threads=1)

    assert report.perplexity == pytest.approx(factor * float(final[1]), rel=tolerance)
    assert report.standard_error == pytest.approx(float(final[2]), rel=4 * tolerance)


@pytest.mark.parametrize(("context", "add_bos"), [(512, False), (512, True), (75, True)])
def test_the_method_is_llama_cpps(tmp_path, story_file, context, add_bos):
    checkpoint = tiny_models.tiny_llama(vocabulary=True, context=512)
    checkpoint.metadata["tokenizer.ggml.add_bos_token"] = add_bos
    model = tiny_models.write_gguf(checkpoint, tmp_path / "model.gguf")

    assert_agrees(model, story_file, context, 1000, 5e-4)


def test_the_divergence_is_llama_cpps(tiny, story_file, tmp_path):
    flags = (
        "-f",
        story_file,
        "-c",
        256,
        "-b",
        256,
        "-t",
        1,
        "--kl-divergence-base",
        tmp_path / "l",
    )
    llama_cpp.run("llama-perplexity", "-m", tiny.llama, *flags)
    close = tiny_models.tiny_llama(vocabulary=True, settings={"rope.freq_base": 5000.0})
    close = tiny_models.write_gguf(close, tmp_path / "close.gguf")
    printed = llama_cpp.run("llama-perplexity", "-m", close, *flags, "--kl-divergence").stdout

    def theirs(label):
        return pytest.approx(float(re.search(rf"{label} *: *([\d.]+)", printed)[1]), rel=0.01)

    _, row = compare(tiny.llama, close, text=story_file, context=256, threads=1).rows

    assert row.kl_mean == theirs("Mean +KLD")
    assert row.kl_percentiles["50"] == theirs("Median +KLD")
    assert row.kl_percentiles["99"] == theirs(r"99\.0% +KLD")
    assert 100 * row.top_token_agreement == theirs("Same top p")


def test_smollm2_agrees_on_wikitext(saved):
    opening = assets.shared_data("wiki.test.raw").read_text("utf-8")[:4000]

    assert_agrees(llama_cpp.gguf(assets.SMOLLM2), saved(opening), 128, 2, 5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("context", "chunks"), [(512, 20), (256, 40), (2048, 5)])
@pytest.mark.parametrize("weight_type", ["F16", "Q8_0", "Q4_K_M", "Q4_0"])
def test_smollm2_agrees_at_each_type_and_context(weight_type, context, chunks):
    model, text = llama_cpp.gguf(assets.SMOLLM2, weight_type), assets.shared_data("wiki.test.raw")

    if weight_type == "F16":
        assert_agrees(model, text, context, chunks, 5e-4)
    else:
        factor = 1 if llama_cpp_rounds_activations() else COST_OF_ROUNDING
        assert_agrees(model, text, context, chunks, 5e-3, factor)
