"""The manual's Python and commands run, and its links lead somewhere."""

import re
import shlex

import pytest

import inferloom
from inferloom.registry import discover
from support import assets, cli, documented_commands, llama_cpp, serving
from support.adapters import random_adapter
from support.gguf_files import opened
from support.tiny_models import write_gguf

PAGES = [assets.ROOT / "README.md", *sorted((assets.ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELL_BLOCK = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for page in PAGES
    for block in SHELL_BLOCK.findall(page.read_text(encoding="utf-8"))
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith("inferloom ")
]
PLUGINS = [assets.ROOT / "examples" / name / f"my_{name}.py" for name in ("gpt2", "no_repeat")]
SERVER = "http://127.0.0.1:8080"


def name_of(page):
    return page.relative_to(assets.ROOT).as_posix()


def python_blocks(page):
    text = page.read_text(encoding="utf-8")
    # Blank lines in front make a traceback's line numbers those of the page.
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in BLOCK.finditer(text)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(assets.ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def server_url():
    with (
        inferloom.load(assets.SMOLLM2) as chat,
        inferloom.load(assets.MINILM) as minilm,
        serving.serve({"chat": chat, "minilm": minilm}) as client,
    ):
        yield str(client.base_url).rstrip("/")


def provide_named_files(block, folder):
    """The model and the adapters that a block expects its reader to have."""
    if '"model.gguf"' in block:
        (folder / "model.gguf").symlink_to(llama_cpp.gguf(assets.SMOLLM2))
    for name in re.findall(r'"(\w+-lora\.gguf)"', block):
        base = opened(llama_cpp.gguf(assets.SMOLLM2))
        adapter, _ = random_adapter(base, only=r"blk\.0\.attn_v\.weight")
        write_gguf(adapter, folder / name)


@pytest.mark.reference
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=name_of)
def test_python_blocks_run(page, folder, request):
    namespace = {"__name__": "snippet"}
    for block in python_blocks(page):
        provide_named_files(block, folder)
        if SERVER in block:
            block = block.replace(SERVER, request.getfixturevalue("server_url"))
        exec(compile(block, page, "exec"), namespace)
    namespace.clear()


def needs_only_the_hub(words):
    models = {assets.SMOLLM2, assets.GPT2, assets.T5_SMALL, assets.MINILM, assets.RERANKER}
    return models.intersection(words) and {"serve", "--ray", "--device"}.isdisjoint(words)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_commands_parse(words):
    cli.parse(words, discover(PLUGINS))


RUNNABLE_COMMANDS = [*filter(needs_only_the_hub, COMMANDS)]


@pytest.mark.parametrize("words", RUNNABLE_COMMANDS, ids=" ".join)
def test_each_command_that_can_run_has_one_check(words):
    assert len(documented_commands.checks_of(words)) == 1


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("words", RUNNABLE_COMMANDS, ids=" ".join)
def test_commands_run(words, folder):
    for name, text in documented_commands.INPUT_FILES.items():
        (folder / name).write_text(text)
    installed = [] if "--plugin" in words else [f"--plugin={path}" for path in PLUGINS]
    seed = ["--seed", documented_commands.SEED] if words[0] in ("generate", "chat") else []
    (check,) = documented_commands.checks_of(words)

    check(cli.run(*words, *installed, *seed, stdin="Hello\n").out)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
