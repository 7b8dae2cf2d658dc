"""What is public keeps working, so the snapshot beside this file only ever grows."""

import re

import pytest

from support import public_api
from support.assets import ROOT


@pytest.mark.reference  # `inferloom_perplexity.harness` imports lm_eval
def test_the_snapshot_holds_the_public_surface():
    recorded, present = public_api.recorded(), public_api.surface()

    assert sorted(recorded - present) == [], "these are promised to users and may not change"
    assert sorted(present - recorded) == [], "new promises: run tests/support/public_api.py"


def test_the_manual_covers_every_public_name():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    code = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
    spans = [span for page in pages for span in code.findall(page.read_text(encoding="utf-8"))]
    documented = set(re.findall(r"\w+", " ".join(spans)))
    paths = [line for line in public_api.recorded() if re.fullmatch(r"inferloom[\w.]+", line)]

    assert "inferloom.Model.generate" in paths
    assert sorted(path for path in paths if not documented.issuperset(path.split("."))) == []
