"""The Python face of `inferloom verify`. The checks themselves are the verify plugin's."""

import importlib
from collections.abc import Iterable, Iterator

import attrs

from inferloom.sources import Source


@attrs.frozen(kw_only=True)
class Finding:
    """The result of one check."""

    check: str

    passed: bool | None
    """None for a check that could not run here."""

    detail: str


def findings(
    source: Source,
    *,
    reference: Source | None = None,
    threads: int | None = None,
    plugins: Iterable[object] = (),
) -> Iterator[Finding]:
    """Yield the result of each check as it ends. `reference` is needed for a GGUF file."""
    # By name and on first use, because the core imports no plugin.
    checks = importlib.import_module("inferloom_verify._checks")
    yield from checks.run(source, reference=reference, threads=threads, plugins=plugins)


def verify(
    source: Source,
    *,
    reference: Source | None = None,
    threads: int | None = None,
    plugins: Iterable[object] = (),
) -> None:
    """Run `inferloom verify`'s checks, and raise `AssertionError` at the first that fails."""
    for finding in findings(source, reference=reference, threads=threads, plugins=plugins):
        if finding.passed is False:
            raise AssertionError(f"{finding.check}: {finding.detail}")
