"""`bench --profile`: where a test's time goes, op by op."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import inferloom
from inferloom.backend import OpTime
from inferloom_commands._output import table


@attrs.frozen(kw_only=True)
class Profiles:
    tests: Mapping[str, list[OpTime]]
    read_bandwidth: float | None

    def record(self) -> dict[str, Any]:
        tests = {
            f"{test}_profile": list(map(attrs.asdict, ops)) for test, ops in self.tests.items()
        }
        return {"read_bandwidth": self.read_bandwidth, **tests}

    def text(self) -> str:
        parts = [self._table(test, ops) for test, ops in self.tests.items()]
        if self.read_bandwidth:
            parts.append(f"The limit is the measured {self.read_bandwidth / 1e9:.1f} GB/s.\n")
        return "".join(f"\n{part}" for part in parts)

    def _table(self, test: str, ops: list[OpTime]) -> str:
        whole = OpTime(
            name="all",
            seconds=sum(op.seconds for op in ops),
            weight_bytes=sum(op.weight_bytes for op in ops),
            operations=sum(op.operations for op in ops),
        )
        heading = [test, "calls", "ms", "of the time", "GB/s", "of the limit", "GOP/s"]
        return table([heading, *(self._row(op, whole.seconds) for op in (*ops, whole))])

    def _row(self, op: OpTime, whole_seconds: float) -> list[str]:
        rates = ["", "", ""]
        if op.weight_bytes and op.seconds:
            read = op.weight_bytes / op.seconds
            share = f"{read / self.read_bandwidth:.0%}" if self.read_bandwidth else ""
            rates = [f"{read / 1e9:.1f}", share, f"{op.operations / op.seconds / 1e9:,.0f}"]
        times = [f"{op.seconds * 1e3:,.2f}", f"{op.seconds / whole_seconds:.1%}"]
        return [op.name, f"{op.calls:,}" if op.calls else "", *times, *rates]


def check_can_profile(model: inferloom.Model) -> None:
    """Fail before the tests rather than after them."""
    with model.program.profile():
        pass


def take_profiles(model: inferloom.Model, tests: Mapping[str, Callable[[], object]]) -> Profiles:
    profiles = {}
    for name, test in tests.items():
        with model.program.profile() as ops:
            started = time.perf_counter()
            test()
            seconds = time.perf_counter() - started
        between = OpTime(name="between ops", seconds=seconds - sum(op.seconds for op in ops))
        profiles[name] = [*ops, between]
    return Profiles(tests=profiles, read_bandwidth=model.program.read_bandwidth())
