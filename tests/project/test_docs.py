"""The manual's Python runs, and its links lead somewhere."""

import re

import pytest

from support import assets

PAGES = [assets.ROOT / "README.md", *sorted((assets.ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(assets.ROOT).as_posix()


def runnable_blocks(page):
    text = page.read_text(encoding="utf-8")
    # Blank lines in front make a traceback's line numbers those of the page.
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in BLOCK.finditer(text)
        if not block[1]
    ]


@pytest.mark.reference
@pytest.mark.parametrize("page", [page for page in PAGES if runnable_blocks(page)], ids=name_of)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(assets.ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for block in runnable_blocks(page):
        exec(compile(block, page, "exec"), namespace)
    namespace.clear()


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
