"""Sampling settings, templates and end tokens, wherever a model's maker puts them."""

import json
import re

import attrs
import pytest

import inferloom
from support import assets, cli, llama_cpp, references
from support.gguf_files import folder_files, llama_arrays, tokenizer_file, write_folder
from support.serving import HELLO
from support.tiny_models import byte_vocabulary, tiny_llama
from support.vocabularies import from_metadata

TOOLS = [{"name": "f"}]
NAMED = [
    {"name": "default", "template": "{{ 'plain' }}"},
    {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
]


def folder_with(path, files):
    (path / "additional_chat_templates").mkdir(parents=True)
    encoded = {
        name: each if isinstance(each, bytes) else json.dumps(each).encode()
        for name, each in files.items()
    }
    return write_folder(
        path, folder_files(*llama_arrays()) | {"tokenizer.json": tokenizer_file()} | encoded
    )


def converted(folder):
    cli.run("convert", folder, folder / "out.gguf")
    return folder / "out.gguf"


def test_a_folders_sampling_settings_are_the_defaults_and_are_converted(tmp_path):
    given = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    folder = folder_with(tmp_path / "m", {"generation_config.json": given})
    expected = {
        "temperature": 0.6,
        "top_k": 20,
        "repeat_penalty": 1.05,
        "repeat_last_n": -1,
        "top_p": 0.95,
    }

    for source in (folder, converted(folder)):
        with inferloom.load(source) as model:
            assert {name: model.defaults[name] for name in expected} == expected
            assert model.generate([1], max_tokens=1, samplers=["min_p"], ignore_eos=True).tokens


def test_a_setting_that_cannot_be_used_gets_a_warning(caplog):
    keys = {"top_p": 1.5, "sequence": "top_k;adaptive_p", "seed": 1, "min_p": 0.0}
    checkpoint = tiny_llama()
    metadata = checkpoint.metadata | {
        f"general.sampling.{key}": value for key, value in keys.items()
    }
    with inferloom.load(attrs.evolve(checkpoint, metadata=metadata)) as model:
        found = [model.defaults[name] for name in ("top_p", "samplers", "seed", "min_p")]
    assert found == [0.95, None, None, 0.0] and caplog.text.count("is not used") == 3


@pytest.mark.reference
def test_the_makers_repetition_penalty_gives_transformers_greedy_text(tmp_path):
    import torch
    import transformers

    for path in assets.hub_folder(assets.SMOLLM2).iterdir():
        if path.name != "generation_config.json":
            (tmp_path / path.name).symlink_to(path)
    settings = {"do_sample": False, "repetition_penalty": 1.5, "eos_token_id": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    with references.load_exact(tmp_path, "numpy") as model:
        # Longer than llama.cpp's window for penalties, with the words to avoid at its start.
        ids = model.tokenizer.encode("Paris, France." + " 1" * 40 + " The capital of France is")
        ours = model.generate(ids, max_tokens=8).tokens
        windowed = model.generate(ids, max_tokens=8, repeat_last_n=64).tokens

    assert ours == reference.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :].tolist()
    assert ours != windowed


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"chat_template.json": {"chat_template": NAMED}},
        {
            "tokenizer_config.json": {"chat_template": "{{ 'stale' }}"},
            "chat_template.jinja": NAMED[0]["template"].encode(),
            "additional_chat_templates/tool_use.jinja": NAMED[1]["template"].encode(),
        },
    ],
    ids=["settings", "processor", "files"],
)
def test_the_template_for_tools_is_found_and_used_with_tools(tmp_path, files):
    folder = folder_with(tmp_path / "m", files)
    for source in (folder, converted(folder)):
        with inferloom.load(source) as model:
            assert (model.chat_text(HELLO), model.chat_text(HELLO, tools=TOOLS)) == ("plain", "f")


@pytest.mark.parametrize(
    "piece", ["<|file_sep|>", "<|repo_name|>", "<fim_pad>", "<eos>", "[EOT]", "<end_of_utterance>"]
)
def test_a_token_that_ends_generation_in_llama_cpp_ends_it_here(piece):
    keys = byte_vocabulary()
    keys["tokenizer.ggml.tokens"].append(piece)
    keys["tokenizer.ggml.token_type"].append(3)
    assert len(keys["tokenizer.ggml.tokens"]) - 1 in from_metadata(keys).end_tokens


def test_a_folders_end_tokens_include_those_that_its_settings_leave_out(tmp_path):
    content = json.loads(tokenizer_file())
    size = len(content["model"]["vocab"]) + len(content["added_tokens"])
    content["added_tokens"].append({"id": size, "content": "<|file_sep|>", "special": False})
    files = {"tokenizer.json": content, "generation_config.json": {"eos_token_id": 0}}
    assert {0, size} <= inferloom.load_tokenizer(folder_with(tmp_path / "m", files)).end_tokens


@pytest.mark.reference
def test_all_of_llama_cpps_end_tokens_are_known():
    source = (llama_cpp.source() / "src/llama-vocab.cpp").read_text()
    listed = source.partition("special_eog_ids.clear();")[2].partition(
        "special_eog_ids.insert(t.second)"
    )[0]
    pieces = re.findall(r'^ +\|\| t\.first == "(.+?)"', listed, re.MULTILINE)
    assert len(pieces) > 20
    for piece in pieces:
        test_a_token_that_ends_generation_in_llama_cpp_ends_it_here(piece)
