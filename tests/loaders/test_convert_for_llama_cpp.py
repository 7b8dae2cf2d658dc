"""llama.cpp loads what `convert` writes, and gives the same answers."""

import numpy as np
import pytest

from support import assets, cli, llama_cpp
from support.gguf_files import (
    folder_files,
    llama_arrays,
    opened,
    stored,
    tokenizer_file,
    write_folder,
)
from support.references import (
    BYTE_IDS,
    BYTE_TEXT,
    cosines,
    llama_cpp_embeddings,
    llama_cpp_logits,
    load,
    load_exact,
)
from support.tiny_models import tiny_bert, tiny_llama, tiny_t5, write_gguf

pytestmark = pytest.mark.reference

FOLDERS = {
    "llama": {"rope_theta": 500},
    "llama3": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            "original_max_position_embeddings": 16,
        }
    },
    "minicpm": {
        "model_type": "minicpm",
        "architectures": ["MiniCPMForCausalLM"],
        "scale_emb": 12,
        "scale_depth": 2,
        "dim_model_base": 8,
    },
}
ENCODERS = {
    "bert": lambda: tiny_bert(vocabulary=True),
    "jina-en": lambda: tiny_bert(vocabulary=True, jina="en"),
    "jina-code": lambda: tiny_bert(vocabulary=True, jina="code"),
    "t5encoder": lambda: tiny_t5(
        vocabulary=True, decoder_layers=0, settings={"attention.causal": False}
    ),
}


@pytest.fixture
def convert(tmp_path):
    path = tmp_path / "converted.gguf"

    def run(source, weight_type):
        cli.run("convert", source, path, "--quantize", weight_type, "-t", 1)
        return path

    yield run
    path.unlink(missing_ok=True)


def completion(path, prompt):
    settings = ["-n", 8, "-c", 256, "-t", 1, "--temp", 0, "-no-cnv", "--no-display-prompt"]
    return llama_cpp.run("llama-completion", "-m", path, "-p", prompt, *settings).stdout


@pytest.mark.parametrize("name", FOLDERS)
def test_a_tiny_folder(name, tmp_path, convert):
    arrays, config = llama_arrays(layers=2)
    files = folder_files(arrays, config | FOLDERS[name] | {"max_position_embeddings": 256})
    folder = write_folder(tmp_path / name, files | {"tokenizer.json": tokenizer_file()})

    theirs = llama_cpp_logits(convert(folder, "F32"))

    with load_exact(folder) as model:
        np.testing.assert_allclose(theirs, model.logits(BYTE_IDS), atol=1e-3)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_a_tiny_decoder(architecture, tmp_path, convert):
    source = write_gguf(tiny_llama(architecture=architecture, vocabulary=True), tmp_path / "a.gguf")

    theirs = llama_cpp_logits(convert(source, "F32"))

    with load_exact(source) as model:
        np.testing.assert_allclose(theirs, model.logits(BYTE_IDS), atol=1e-3)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_tiny_encoder(name, tmp_path, convert):
    source = write_gguf(ENCODERS[name](), tmp_path / "a.gguf")

    theirs = llama_cpp_embeddings(convert(source, "F16"), [BYTE_TEXT], "--pooling", "mean")

    with load(source) as model:
        assert cosines(theirs, model.embed([BYTE_TEXT], pooling="mean")) > 0.9999


def test_smollm2_has_llama_quantizes_tensors_and_its_text(convert):
    theirs = llama_cpp.gguf(assets.SMOLLM2, "Q4_0")

    ours = convert(assets.hub_folder(assets.SMOLLM2), "Q4_0")

    expected, actual = opened(theirs).tensors, opened(ours).tensors
    assert actual.keys() == expected.keys()
    assert [name for name in actual if stored(actual[name]) != stored(expected[name])] == []
    prompt = "In 1889, the capital of France was"
    assert completion(ours, prompt) == completion(theirs, prompt) != ""


def test_t5_translates(convert):
    path = convert(assets.hub_folder(assets.T5_SMALL), "Q8_0")

    text = completion(path, "translate English to German: The house is wonderful.")

    assert text.split("[end of text]")[0].strip() == "Das Haus ist wunderbar."


def test_minilm_gives_the_vectors_of_its_folder(convert):
    folder = assets.hub_folder(assets.MINILM)
    texts = ["Héllo, World!", "A cat sat on 3 mats.", "naïve 東京 tokenization"]

    theirs = llama_cpp_embeddings(convert(folder, "F16"), texts)

    with load(folder) as model:
        assert cosines(theirs, model.embed(texts)).min() > 0.9999
