import codecs
import os
import re
import signal
from pathlib import Path

import pytest

import inferloom
from support import assets, cli, llama_cpp

GREEDY = ("-n", 8, "--temp", 0, "-t", 1)


def shown_prompt(outcome):
    """The bytes that --verbose-prompt listed."""
    return bytes(map(int, re.findall(r"^ *(\d+) -> ", outcome.err, re.MULTILINE)))


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_prints_only_the_answer_and_puts_timings_on_stderr(tiny, api, kind):
    path = getattr(tiny, kind)
    outcome = cli.run("generate", "-m", path, "-p", "Once", *GREEDY)
    assert outcome.out == api(path).generate("Once", max_tokens=8, temperature=0).text + "\n"
    assert re.search(r"prompt: \d tokens.*answer: 8 tokens at", outcome.err)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--temp 1.5 --top-k 9 --top-p 0.5", {"temperature": 1.5, "top_k": 9, "top_p": 0.5}),
        ("--min-p 0.6 --repeat-penalty 3", {"min_p": 0.6, "repeat_penalty": 3}),
        ("-l 65+20 -l 66+20 -l 67-inf", {"logit_bias": {65: 20, 66: 20, 67: False}}),
        (r"-l 10+30 -r \n\n --stop x", {"logit_bias": {10: 30}, "stop": ["\n\n", "x"]}),
        ("-l 257+30 --ignore-eos", {"logit_bias": {257: 30}, "ignore_eos": True}),
        ("--samplers temperature;top_k", {"samplers": ["temperature", "top_k"]}),
        ("--mirostat 2 --mirostat-ent 1", {"mirostat": 2, "mirostat_tau": 1}),
        ("--beams 3 --early-stopping never", {"beams": 3, "early_stopping": "never"}),
    ],
)
def test_flags_mean_what_the_options_mean(tiny, api, flags, options):
    arguments = ["-m", tiny.llama, "-p", "Once", "-n", 12, "-s", 7, "--json", *flags.split()]
    (record,) = cli.run("generate", *arguments).records
    done = api(tiny.llama).generate("Once", max_tokens=12, seed=7, **options)
    assert (record["text"], record["tokens"]) == (done.text, done.tokens)
    assert record["finish_reason"] == done.finish_reason


def test_a_flag_that_is_not_given_leaves_the_models_own_default(tiny):
    def tokens(*flags):
        return cli.run("generate", "-m", tiny.t5, "-p", "a", "-n", 12, "--json", *flags).records

    assert tokens() == tokens("--temp", 0) != tokens("--temp", 0.8, "-s", 1)


def test_llama_cpps_numbers_for_no_limit_and_no_seed(tiny):
    def tokens(*flags):
        arguments = ["-m", tiny.llama, "-p", "a" * 200, "--ignore-eos", "--json", *flags]
        return cli.run("generate", *arguments).records[0]["tokens"]

    first = tokens("-n", -1, "-s", -1, "-c", 0, "-t", -1)
    assert len(first) == 56
    assert tokens("-s", -1) != first
    assert len(tokens("-n", -2, "-c", 210)) == 10


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ([], "a\n\t\"'\\é C:\\dir\\"),
        (["-e"], "a\n\t\"'\\é C:\\dir\\"),
        (["--no-escape"], r"a\n\t\"\'\\\xc3\xa9 C:\dir" + "\\"),
    ],
)
def test_escapes_in_a_prompt(tiny, flags, prompt):
    typed = r"a\n\t\"\'\\\xc3\xa9 C:\dir" + "\\"
    outcome = cli.run(
        "generate", "-m", tiny.llama, "-p", typed, *flags, *GREEDY, "--verbose-prompt"
    )
    assert shown_prompt(outcome) == prompt.encode()


@pytest.mark.parametrize(
    "data",
    [
        "é\\n\n\n".encode(),
        codecs.BOM_UTF8 + "é\\n\r\n\r\n".encode(),
        "é\\n\r\n\r\n".encode("utf-16"),
    ],
)
def test_file_or_pipe_loses_one_newline_and_has_no_escapes(tiny, saved, data):
    arguments = ["generate", "-m", tiny.llama, *GREEDY, "--verbose-prompt"]
    expected = "é\\n\n".encode()
    assert shown_prompt(cli.run(*arguments, "-f", saved(data))) == expected
    assert shown_prompt(cli.run(*arguments, "-f", "-", stdin=data)) == expected
    assert shown_prompt(cli.run(*arguments, stdin=data)) == expected


def test_several_prompts_and_several_answers(tiny, api):
    arguments = ["generate", "-m", tiny.llama, "-p", "a", "-p", "b", "-n", 5, "-s", 1, "--n", 2]
    expected = api(tiny.llama).generate(["a", "b"], max_tokens=5, seed=1, n=2, logprobs=1)

    records = cli.run(*arguments, "--json", "--logprobs", 1).records

    for index, (record, done) in enumerate(zip(records, expected, strict=True)):
        assert (record["index"], record["tokens"]) == (index, done.tokens)
        assert record["alternatives"][0]["tokens"] == done.alternatives[0].tokens
        assert record["logprobs"][0]["logprob"] == pytest.approx(done.logprobs[0].logprob, abs=1e-3)
    texts = [each.text for done in expected for each in (done, *done.alternatives)]
    assert cli.run(*arguments).out == "\n\n".join(texts) + "\n"


def test_grammar_flags(tiny, saved):
    def text(*flags):
        return cli.run("generate", "-m", tiny.llama, "-p", "a", "-n", 40, *flags).out

    assert text("--grammar", r'root ::= "x\ny"') == "x\ny\n"
    assert text("--grammar-file", saved('root ::= "yes"\r\n'.encode("utf-16"))) == "yes\n"
    assert text("-j", '{"const": 42}').strip() == "42"
    assert text("--json-schema-file", saved('\ufeff{"const": 43}')).strip() == "43"
    assert "not valid JSON" in cli.refusal("generate", "-m", tiny.llama, "-p", "a", "-j", "{")


def test_model_flags_reach_load(tiny, monkeypatch):
    def load(source, *, progress, plugins, **keywords):
        raise inferloom.InferloomError(f"{source} {sorted(keywords.items())}")

    monkeypatch.setattr(inferloom, "load", load)
    flags = "--backend b --quantize q4_0 -dev d -t 3 -c 99 -np 2 -ctk Q8_0 -ctv f32"
    overrides = ["a.b=int:1,c=str:x,y:z", "--override-kv", "d=bool:false,e=float:0.5"]
    message = cli.refusal(
        "generate", "-hf", "o/n", "-p", "a", *flags.split(), "--override-kv", *overrides
    )
    expected = {
        "backend": "b",
        "quantize": "q4_0",
        "device": "d",
        "threads": 3,
        "context": 99,
        "parallel": 2,
        "cache_type_k": "q8_0",
        "cache_type_v": "f32",
        "overrides": {"a.b": 1, "c": "x,y:z", "d": False, "e": 0.5},
    }
    assert f"o/n:GGUF {sorted(expected.items())}" in message
    assert "o/n:Q8_0 []" in cli.refusal("generate", "-hf", "o/n:Q8_0", "-p", "a")


def test_plugins_option_that_clashes_with_a_flag_gets_another_spelling(tiny, saved):
    plugin = saved(
        """
import inferloom

def create(options, context):
    raise inferloom.InferloomError(f"got {options['json']}")

@inferloom.hookimpl
def inferloom_samplers():
    option = inferloom.Option(name="json", help="Clashes.", type=dict, flags=("-p", "-z"))
    return [inferloom.SamplerKind(name="clash", options=(option,), create=create, order=1)]
""",
        "clash.py",
    )
    arguments = ["generate", "--plugin", plugin, "-m", tiny.llama, "-p", "a", "--json"]
    assert "got {'a': 1}" in cli.refusal(*arguments, "--option-json", '{"a": 1}')
    assert "got {}" in cli.refusal(*arguments, "-z", "{}")


def test_closed_pipe_ends_quietly(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    with cli.start("generate", "-m", tiny.llama, "-p", "a", *GREEDY, stdout=writer) as process:
        os.close(writer)
        complaints = process.stderr.read().decode()
    assert process.returncode == 0
    assert not re.search("pipe|Traceback|Exception", complaints)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has /dev/full")
def test_full_disk_is_one_message(tiny):
    with (
        Path("/dev/full").open("wb") as full,
        cli.start("tokenize", "-m", tiny.llama, "-p", "a", stdout=full) as process,
    ):
        complaints = process.stderr.read().decode()
    assert process.returncode == 1
    assert (
        complaints
        == "inferloom: error: Cannot write to standard output: No space left on device.\n"
    )


def test_ctrl_c_ends_a_run_without_a_traceback(tiny):
    arguments = ["-m", tiny.llama, "-p", "a", "-c", 100_000, "--ignore-eos", "-t", 1]
    with cli.start("generate", *arguments) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        complaints = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert b"Traceback" not in complaints


@pytest.mark.reference
def test_real_t5_translates_a_file_line_by_line(saved):
    lines = saved("The house is wonderful.\r\n\r\nThank you.\r\n")
    template = ["--template", "translate English to German: {}"]
    model = llama_cpp.gguf(assets.T5_SMALL)
    outcome = cli.run("generate", "-m", model, "-t", 1, "--lines", lines, *template)
    assert outcome.out == "Das Haus ist wunderbar.\n\nVielen Dank.\n"


def test_a_draft_model_changes_no_text(tiny):
    words = ["generate", "-m", tiny.llama, "-p", "Once", "-n", 12, "--temp", 0]

    assert cli.run(*words, "-md", tiny.llama, "--draft-quantize", "q4_0").out == cli.run(*words).out
    assert "cannot be a draft" in cli.refusal(*words, "-md", tiny.t5)
