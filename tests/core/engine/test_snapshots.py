"""Where a prompt's recurrent state is saved for later prompts."""

import pytest

from inferloom._engine.snapshots import Spacing
from inferloom._engine.task import Work


@pytest.mark.parametrize("start", [0, 1, 3, 4, 5, 9, 38])  # a fork may start inside a page
def test_snapshots_lie_at_page_boundaries_after_the_start(start):
    """A state is published under the key of a full page, so it must cover exactly those tokens."""
    work = Work(tokens=[0] * 43, wanted_from=42, reuse_prefix=True)

    positions = Spacing(page_size=4, least=4, most=8).plan(work, start, shared=0)

    assert positions[-1] == 40
    assert [at for at in positions if at % 4 or at <= start] == []
