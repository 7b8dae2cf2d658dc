"""A machine that a program and its pages share until the program is closed."""

from inferloom.errors import ModelClosed
from inferloom_cpu import _native


class MachineHandle:
    def __init__(self, machine: "_native.Machine"):
        self._machine: _native.Machine | None = machine

    def get(self) -> "_native.Machine":
        if self._machine is None:
            raise ModelClosed("The model is closed.")
        return self._machine

    def close(self) -> None:
        self._machine = None
