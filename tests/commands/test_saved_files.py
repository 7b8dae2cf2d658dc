"""Each file that a command reads gives the same result however it was saved, or says why not."""

import pytest

from support import cli

GREEDY = ("-n", 8, "--temp", 0, "-t", 1, "--json")
TEXT = "café\nfor two\n"
JSON_LINES = '{"id": "é", "text": "café"}\n"for two"\n'
MESSAGES = '{"messages": [{"role": "user", "content": "café"}]}\n'
TABLE = 'id,text\né,"café\nfor two"\n'
GRAMMAR = '# a list\nroot ::= item+\nitem ::= "é" [a-z] "\\n"\n'
SCHEMA = '{\n  "enum": ["é", "è"]\n}\n'
TEMPLATE = "é:\n{{ messages[0].content }}\n"

# A model, a command, the file's text, and whether blank lines at its end are content.
READERS = [
    ("llama", ("generate", *GREEDY, "-f"), TEXT, True),
    ("llama", ("generate", *GREEDY, "--lines"), TEXT, True),
    ("llama", ("generate", *GREEDY, "-p", "a", "--grammar-file"), GRAMMAR, False),
    ("llama", ("generate", *GREEDY, "-p", "a", "--json-schema-file"), SCHEMA, False),
    ("llama", ("chat", *GREEDY, "--jsonl"), MESSAGES, False),
    ("llama", ("chat", *GREEDY, "-p", "a", "--system-file"), TEXT, True),
    ("llama", ("chat", *GREEDY, "-p", "a", "--chat-template-file"), TEMPLATE, True),
    ("bert", ("embed", "-t", 1, "--jsonl"), JSON_LINES, False),
    ("bert", ("embed", "-t", 1, "--csv"), TABLE, False),
    ("reranker", ("rerank", "-t", 1, "-q", "a", "--lines"), TEXT, True),
    ("llama", ("tokenize", "-f"), TEXT, True),
]


@pytest.mark.parametrize(
    ("model", "command", "text", "keeps_blank_lines"),
    READERS,
    ids=[f"{command[0]} {command[-1]}" for _, command, *_ in READERS],
)
def test_a_file_reads_the_same_however_it_was_saved(
    tiny, saved, model, command, text, keeps_blank_lines
):
    def run(content, code=0):
        return cli.run(*command, saved(content), "-m", getattr(tiny, model), code=code)

    clean, from_windows = run(text), text.replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        assert run(from_windows.encode(encoding)).out == clean.out
    assert "Save it as UTF-8" in run(from_windows.encode("cp1252"), code=1).err

    padded = run(text + "\n \n")
    assert "blank lines" not in clean.err
    assert "ends with blank lines" in padded.err if keeps_blank_lines else padded.out == clean.out
