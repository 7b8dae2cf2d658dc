"""The conformance suite: holds any backend to the answers of the `numpy` reference.

Every check raises `AssertionError` on a mismatch, so it fits any test runner.
"""

from collections.abc import Callable, Iterable

import attrs

from inferloom.backend import Backend
from inferloom.registry import Registry, discover
from inferloom.sources import Source
from inferloom.testing import (
    _attention,
    _blocks,
    _experts,
    _memory,
    _models,
    _row_ops,
    _steps,
    _weight_types,
)
from inferloom.testing._trial import Needing, Trial
from inferloom.testing._verify import Finding, findings, verify

__all__ = ["Case", "Finding", "cases", "check_model", "findings", "verify"]


@attrs.frozen
class Case:
    """One promise of the backend seam, named like `attention/cached/alibi`."""

    name: str
    _check: Callable[[Trial], None] = attrs.field(repr=False)
    _registry: Registry = attrs.field(repr=False)

    @property
    def features(self) -> frozenset[str]:
        """Those that it needs. On a backend without them it checks the rewrite, if there is one."""
        return frozenset([self._check.feature] if isinstance(self._check, Needing) else [])

    def run(self, backend: str | Backend, *, device: str | None = None, threads: int = 1) -> None:
        self._check(Trial(backend, self._registry, device=device, threads=threads))


def cases(*, plugins: Iterable[object] = ()) -> list[Case]:
    """List the cases for every op, kind of step and cache type, and every installed weight type."""
    registry = discover(plugins)
    checks = {
        **_row_ops.CHECKS,
        **_weight_types.checks(registry),
        **_experts.checks(registry),
        **_attention.CHECKS,
        **_memory.CHECKS,
        **_steps.CHECKS,
        **_blocks.CHECKS,
    }
    return [Case(name, check, registry) for name, check in checks.items()]


def check_model(
    backend: str | Backend,
    source: Source,
    *,
    quantize: str | None = None,
    device: str | None = None,
    threads: int = 1,
    plugins: Iterable[object] = (),
) -> None:
    """Run all that a model can do, batched and cached. `source` is whatever `load` takes."""
    trial = Trial(backend, discover(plugins), device=device, threads=threads)
    _models.check_source(trial, source, quantize)
