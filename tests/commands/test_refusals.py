"""Every mistake gets one message that names its cause and the way out, and no result."""

import re
import shlex

import attrs
import pytest

from support import cli
from support.tiny_models import tiny_llama, write_gguf

LONG = "x" * 300


def split(line, tiny):
    return [word.format_map(vars(tiny)) if "{}" not in word else word for word in shlex.split(line)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"generate -m {{llama}} -p {LONG}", "300.*256"),
        (f"generate -m {{llama}} -p a -p {LONG} --json", "index 1.*300.*256"),
        (f"embed -m {{bert}} -p a -p {LONG}", "index 1.*302.*256.*--truncate"),
        (f"rerank -m {{reranker}} -q a b {LONG}", "index 1.*256.*--truncate"),
        ("generate -m {llama} -p ''", "prompt is empty"),
        ("generate -m {llama} -p a -l 262+1", "token 262.*261"),
        ("tokenize -m {llama} --decode -p '1 262'", "'262' is not a token id.*261"),
        ("generate -m {bert} -p a", "cannot generate.*It can embed"),
        ("generate -m {bert} --lines -", "cannot generate.*It can embed"),
        ("chat -m {bert} -p a", "cannot generate.*It can embed"),
        ("rerank -m {llama} -q a b", "cannot rerank.*It can generate"),
        ("rerank -m {t5} -q a b", "cannot rerank.*It can generate"),
        ("generate -m /no/such.gguf -p a", "/no/such.gguf does not exist"),
        ("generate -m /no/such.gguf -p a --top-p 2", "--top-p 2.0.*at most 1"),
        ("generate -m {llama} -f /no/such.txt", "Cannot read /no/such.txt"),
        ("generate -m {llama} -f {llama}", "not .*text"),
        ("generate -m {llama} -p a -o /no/such/out.txt", "Cannot write /no/such/out.txt"),
        ("generate -m {llama} -p a --backend nunpy", "Did you mean 'numpy'"),
        ("generate -m {llama} -p a --samplers top_j", "Did you mean"),
        ("bench -m {llama}", "context of 513, but it is 256"),
    ],
)
def test_failure(tiny, line, cause):
    message = cli.refusal(*split(line, tiny), stdin="a\nb\n")
    assert len(re.findall("^inferloom: error: ", message, re.MULTILINE)) == 1
    assert re.search(cause, message)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate -p a", "no model"),
        ("generate -m {llama} -p Once upon", "'upon' belongs to no flag.*in quotes, after -p"),
        ("plugins all", r"'all' belongs to no flag\.$"),
        ("generate -m a -m b -p a", "only one model"),
        ("generate -m {llama}", "no text"),
        ("generate -m {llama} -p a -f b", "either -p or -f"),
        ("generate -m {llama} -p a -ngl 99", "No such option.*-ngl"),
        ("generate -m {llama} -p a -fa", "No such option.*-fa"),
        (r"generate -m {llama} -p 'a\xff'", "not UTF-8"),
        ("generate -m {llama} -p a -l 5", "such as 15043"),
        ("generate -m {llama} -p a --override-kv a=1", "KEY=TYPE:VALUE"),
        ("generate -m {llama} -p a --logprobs 0", "--logprobs needs --json"),
        ("generate -m {llama} --lines a --n 2", "--n needs --json"),
        ("generate -m {llama} --lines a -p a", "use --template"),
        ("generate -m {llama} --lines a --jsonl a", "either --lines or --jsonl"),
        ("generate -m {llama} --lines a --field a", "--field needs --jsonl"),
        ("generate -m {llama} --lines a --template abc", "needs a {}"),
        ("generate -m {llama} --lines a --resume", "--resume needs -o"),
        ("generate -m {llama} --lines a -o a.npy", "Only embed"),
        ("classify -m {bert} -p a -o a.npy", "Only embed"),
        ("generate -m {llama} --jsonl a --field ''", "--field is empty"),
        ("classify -m {bert} --jsonl a --pair-field ''", "--pair-field is empty"),
        ("generate -m {llama} --lines {t5} -o {t5}", "overwrite"),
        ("generate -m {llama} -p a -o {llama}", "overwrite"),
        ("generate -m {llama} -f - -f -", "Standard input can be read only once"),
        ("chat -m {llama} --system-file -", "Standard input can be read only once"),
        ("chat -m {llama} -o out.txt", "-o needs"),
        ("chat -m {llama} --system a --system-file b", "either --system"),
        ("embed -m {bert} -p a --pooling none -o a.npy", "each token"),
        ("embed -m {bert} -p a --similarity -o a.npy", "--similarity"),
        ("tokenize -m {llama} -p a --ids --count", "only one"),
        ("bench -m {t5} -p 8 -d 8", "decoder-only"),
        ("bench -m {llama} -p 0 -n 0", "nothing to measure"),
    ],
)
def test_bad_usage(tiny, line, cause):
    assert re.search(cause, cli.refusal(*split(line, tiny), code=2))


@pytest.mark.parametrize("flag", ["--system-file", "--chat-template-file", "--grammar-file"])
def test_output_overwrites_no_file_that_a_flag_reads(tiny, tmp_path, flag):
    path = tmp_path / "mine.txt"
    path.write_text('root ::= "{{ 1 }}"')

    message = cli.refusal("chat", "-m", tiny.llama, "-p", "a", flag, path, "-o", path, code=2)

    assert f"-o would overwrite {path}" in message
    assert path.read_text() == 'root ::= "{{ 1 }}"'


@pytest.mark.parametrize("command", [["generate", "-p", "a"], ["info"]])
def test_unknown_architecture_lists_those_installed(tmp_path, command):
    known = tiny_llama()
    unknown = attrs.evolve(known, metadata=known.metadata | {"general.architecture": "mamba9"})
    message = cli.refusal(*command, "-m", write_gguf(unknown, tmp_path / "model.gguf"))
    assert re.search("'mamba9'.*Installed: .*bert.*llama.*t5", message)


def test_prompt_may_look_like_a_flag(tiny):
    assert cli.run("tokenize", "-m", tiny.llama, "-p", "-ngl", "--count").out == "4\n"
