"""A llama-server's command line and environment start this server, or are refused by name."""

import os
import re

import pytest

import inferloom
from inferloom_server import _running
from inferloom_server._llama_server.translation import _flags
from support import cli, llama_cpp, serving
from support.tiny_models import tiny_llama, write_gguf


@pytest.fixture
def started(monkeypatch):
    """Gives what `serve` would run with."""
    given = []
    monkeypatch.setattr(_running, "run", lambda *values, **others: given.append((values, others)))
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def start(*arguments, **variables):
        os.environ.update({f"LLAMA_ARG_{name}": value for name, value in variables.items()})
        notices = cli.run("serve", *arguments).err
        (models, settings, _), address = given.pop()
        return models, settings, address, notices

    return start


@pytest.mark.reference
def test_every_flag_and_variable_of_its_manual_has_a_meaning():
    manual = (llama_cpp.source() / "tools/server/README.md").read_text()
    rows = re.findall(r"^\| `(-.*?)` \|(.*)", manual, re.MULTILINE)
    known = {name: flag for flag in _flags() for name in flag.spellings}
    own = set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", cli.run("serve", "--help").out))

    assert len(rows) > 250
    for spellings, text in rows:
        names = re.findall(r"(?:^|, )(--?[A-Za-z][\w.-]*)", spellings)
        assert [name for name in names if name not in known and name not in own] == []
        for variable in re.findall(r"env: LLAMA_ARG_(\w+)", text):
            assert {known[name].variable.lstrip("!") for name in names} == {variable}
        takes_value = not spellings.endswith(names[-1])
        assert all(bool(known[name].takes) == takes_value for name in names if name in known), names


def test_a_key_file_in_the_environment_closes_the_server(started, tmp_path):
    (tmp_path / "keys").write_text("one\n")
    _, settings, _, notices = started("-m", "a.gguf", API_KEY_FILE=str(tmp_path / "keys"))
    assert settings.api_keys == ("one",) and "Reading LLAMA_ARG_API_KEY_FILE" in notices


def test_a_container_is_set_up_by_variables_and_a_flag_wins(started):
    models, settings, address, notices = started(
        *("--port", 1, "--ctx_size", 64),
        HF_REPO="acme/tiny:Q8_0",
        HF_FILE="tiny.gguf",
        PORT="2",
        CTX_SIZE="128",
        HOST="localhost",
        UBATCH="32",
        CACHE_TYPE_K="q5_0",
        N_GPU_LAYERS="99",
        NO_CACHE_PROMPT="1",
        UI="false",
        JINJA="1",
        MLOCK="0",
        THINK="deepseek",
        THINK_BUDGET="-1",
        REASONING="off",
        CHAT_TEMPLATE_KWARGS='{"mood": "calm"}',
    )

    (model,) = models.values()
    assert model.source == "acme/tiny:tiny.gguf"
    assert model.keywords == {
        "context": 64,
        "step_tokens": 32,
        "cache_type_k": "q8_0",
        "chat_template": None,
    }
    assert (address["host"], address["port"], settings.page) == ("localhost", 1, False)
    assert settings.defaults == {
        "reuse_prefix": False,
        "reasoning_format": "deepseek",
        "template_variables": {"mood": "calm", "enable_thinking": False},
    }
    assert "LLAMA_ARG_N_GPU_LAYERS changes nothing" in notices and "q5_0 becomes q8_0" in notices


def test_a_model_flag_replaces_either_variable_and_a_preset_gives_way(started):
    models, *_ = started("-m", "a.gguf", HF_REPO="acme/tiny")
    assert list(models) == ["a.gguf"]
    del os.environ["LLAMA_ARG_HF_REPO"]
    models, _, address, _ = started(
        "--port", 5, "--fim-qwen-3b-default", "-hft", "secret", "--offline"
    )
    assert list(models) == ["ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF:GGUF"] and address["port"] == 5
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_OFFLINE"]) == ("secret", "1")


def test_aliases_follow_the_order_of_the_models_whatever_flags_name_them(started):
    models, *_ = started(
        *("-hf", "acme/one", "-a", "first"),
        *("-m", "two.gguf", "-a", "second"),
        *("--hf-repo=acme/three:Q8_0", "-a", "third"),
    )
    assert [(name, model.source) for name, model in models.items()] == [
        ("first", "acme/one:GGUF"),
        ("second", "two.gguf"),
        ("third", "acme/three:Q8_0"),
    ]


def test_it_says_that_an_adapter_applies_although_it_was_asked_not_to(started):
    *_, notices = started("-m", "a.gguf", "--lora", "b.gguf", "--lora-init-without-apply")
    assert "a single --lora still applies" in notices


def test_a_value_that_looks_like_a_flag_stays_a_value(started):
    _, settings, *_ = started("-m", "a.gguf", "--stop", "--lora", "--api-key", "-fa")
    assert (settings.defaults["stop"], settings.api_keys) == (["--lora"], ("-fa",))


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--ssl-key-file", "a.pem"], {}, "--ssl-key-file is not supported: put a proxy"),
        (["--context-shift"], {}, "the answers would not be those"),
        (["--chat-template", "llama3"], {}, "Jinja source or chatml"),
        (["--rope-freq-base", "much"], {}, "takes a number"),
        (["-ngl"], {}, "-ngl needs a value"),
        ([], {"API_PREFIX": "/x"}, "LLAMA_ARG_API_PREFIX is not supported"),
        ([], {"NO_JINJA": "1"}, "LLAMA_ARG_NO_JINJA is not supported"),
        ([], {"API_KEY": "x"}, "LLAMA_ARG_API_KEY is set, but unknown here"),
        ([], {"UI": "maybe"}, "must be true or false"),
    ],
)
def test_what_would_change_answers_or_access_is_refused(monkeypatch, arguments, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert words in cli.refusal("serve", "-m", "a.gguf", *arguments, code=2)


def test_aliases_rope_samplers_and_the_template_take_effect(tmp_path):
    path = write_gguf(tiny_llama(vocabulary=True, chat_template="{{ 1 }}"), tmp_path / "a.gguf")
    flags = ["-m", path, "-m", path, "-a", "one,uno", "-t", 1, "--sampler-seq", "kta"]
    flags += ["--rope-scaling", "linear", "--rope-scale", 8, "--chat-template", "chatml"]
    with serving.launch(*flags) as server:
        body = {
            "model": "uno",
            "prompt": "Some text",
            "n_predict": 1,
            "n_probs": 1,
            "temperature": 0,
        }
        answer = server.ok("/completion", **body)
        prompt = server.ok("/apply-template", messages=serving.HELLO)["prompt"]

    scaled = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 8.0}
    found = []
    for overrides in (scaled, None):
        with inferloom.load(path, overrides=overrides) as model:
            found.append(
                model.generate("Some text", max_tokens=1, logprobs=0, temperature=0)
                .logprobs[0]
                .logprob
            )
    assert answer["completion_probabilities"][0]["logprob"] == found[0] != found[1]
    assert answer["model"] == "one" and prompt.startswith("<|im_start|>user")
    assert answer["generation_settings"]["samplers"] == ["top_k", "temperature"]
