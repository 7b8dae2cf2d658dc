"""`bench --profile`: where a test's time goes, op by op."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import inferloom
from inferloom.backend import OpTime
from inferloom_command_kit import table

_MANY_CORES = 16


@attrs.frozen(kw_only=True)
class Profiles:
    tests: Mapping[str, list[OpTime]]
    read_bandwidth: float | None
    arithmetic_rates: Mapping[str, float]

    threads: int | None
    """How many the backend computes on, if it says."""

    def record(self) -> dict[str, Any]:
        tests = {
            f"{test}_profile": list(map(attrs.asdict, ops)) for test, ops in self.tests.items()
        }
        scaling = {f"{test}_scaling": self._scaling(ops) for test, ops in self.tests.items()}
        return {
            **scaling,
            "read_bandwidth": self.read_bandwidth,
            "arithmetic_rates": self.arithmetic_rates,
            **tests,
        }

    def text(self) -> str:
        parts = [self._table(test, ops) for test, ops in self.tests.items()]
        limits = [f"{self.read_bandwidth / 1e9:.1f} GB/s"] if self.read_bandwidth else []
        limits += [
            f"{rate / 1e9:,.0f} GOP/s in {name}" for name, rate in self.arithmetic_rates.items()
        ]
        notes = [f"The measured limits: {'; '.join(limits)}.\n"] if limits else []
        for test, ops in self.tests.items():
            if scaling := self._scaling(ops):
                notes.append(
                    f"{scaling['serial_share']:.1%} of the {test} test ran on one thread, so "
                    f"{_MANY_CORES} cores could be at most {scaling['speedup_at_16_cores']:.1f} "
                    f"times as fast as {self.threads}.\n"
                )
        return "".join(f"\n{part}" for part in (*parts, "".join(notes)) if part)

    def _scaling(self, ops: list[OpTime]) -> dict[str, float] | None:
        """By Amdahl's law, which takes memory to keep up with the cores."""
        if not self.threads or any(op.serial_seconds is None for op in ops):
            return None
        share = sum(op.serial_seconds or 0 for op in ops) / sum(op.seconds for op in ops)
        speedup = 1 / (share + (1 - share) * self.threads / _MANY_CORES)
        return {"serial_share": share, "speedup_at_16_cores": speedup}

    def _table(self, test: str, ops: list[OpTime]) -> str:
        whole = OpTime(
            name="all",
            seconds=sum(op.seconds for op in ops),
            weight_bytes=sum(op.weight_bytes for op in ops),
            operations=sum(op.operations for op in ops),
        )
        heading = [test, "calls", "ms", "of the time", "GB/s", "GOP/s", "of the limit"]
        least = [self._least_seconds(op) for op in ops]
        rows = zip((*ops, whole), (*least, sum(least)), strict=True)
        return table([heading, *(self._row(*row, whole.seconds) for row in rows)])

    def _least_seconds(self, op: OpTime) -> float:
        """The op's roofline time: that of reading its weights or of its arithmetic, if longer."""
        return max(
            op.weight_bytes / (self.read_bandwidth or math.inf),
            op.operations / self.arithmetic_rates.get(op.arithmetic or "", math.inf),
        )

    def _row(self, op: OpTime, least_seconds: float, whole_seconds: float) -> list[str]:
        rates = ["", "", ""]
        if op.weight_bytes and op.seconds:
            rates = [
                f"{op.weight_bytes / op.seconds / 1e9:.1f}",
                f"{op.operations / op.seconds / 1e9:,.0f}",
                f"{least_seconds / op.seconds:.0%}" if least_seconds else "",
            ]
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
        rest = seconds - sum(op.seconds for op in ops)
        between = OpTime(name="between ops", seconds=rest, serial_seconds=rest)
        profiles[name] = [*ops, between]
    return Profiles(
        tests=profiles,
        read_bandwidth=model.program.read_bandwidth(),
        arithmetic_rates=model.program.arithmetic_rates(),
        threads=getattr(model.program, "threads", None),
    )
