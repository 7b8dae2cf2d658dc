"""The values that a type's codes stand for, before they are scaled."""

import numpy as np

from inferloom.arrays import Bytes, Floats


class Levels:
    """Every whole number from `lowest` to `highest`. Codes count from the lowest."""

    def __init__(self, lowest: int, highest: int):
        self.lowest, self.highest = np.float32(lowest), np.float32(highest)

    def round(self, x: Floats) -> Floats:
        """Replace each value by the nearest level."""
        np.rint(x, out=x)
        np.maximum(x, self.lowest, out=x)
        return np.minimum(x, self.highest, out=x)

    def codes(self, levels: Floats) -> Bytes:
        return (levels - self.lowest).astype(np.uint8)


class Codebook(Levels):
    """Some whole numbers, in ascending order."""

    def __init__(self, *levels: int):
        super().__init__(levels[0], levels[-1])
        self._levels = np.array(levels, np.float32)
        # Every border between two levels is a multiple of a half, so a table of those is exact.
        halves = np.arange(self.lowest, self.highest + 1, 0.5) + 0.25
        self._codes = np.abs(halves[:, None] - self._levels).argmin(axis=1).astype(np.uint8)
        self._nearest = self._levels[self._codes]

    def round(self, x: Floats) -> Floats:
        self._nearest.take(self._half_steps(x), out=x, mode="clip")
        return x

    def codes(self, levels: Floats) -> Bytes:
        codes: Bytes = self._codes.take(self._half_steps(levels), mode="clip")
        return codes

    def _half_steps(self, x: Floats) -> np.ndarray:
        steps = np.minimum(x, self.highest)
        steps -= self.lowest
        return np.multiply(steps, 2, out=steps).astype(np.int32)


IQ4_LEVELS = Codebook(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
