"""Stands in for tensors that are not downloaded yet, so that settings can be tried without them."""

from collections.abc import Iterator, Mapping
from typing import NoReturn

from inferloom.tensor import Tensor


class AbsentTensors(Mapping[str, Tensor]):
    """Any access raises, so a model that is refused before that is refused by settings alone."""

    def __getitem__(self, name: str) -> Tensor:
        _stop()

    def __iter__(self) -> Iterator[str]:
        _stop()

    def __len__(self) -> int:
        _stop()


def _stop() -> NoReturn:
    raise RuntimeError("The tensors are not downloaded yet.")
