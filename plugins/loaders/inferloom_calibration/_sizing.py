"""Finds the types for a file of a given size."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from inferloom import Checkpoint, Tensor
from inferloom.arrays import Ints
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom_calibration import _choosing
from inferloom_calibration._effects import measure_effects
from inferloom_calibration._running import Host
from inferloom_calibration._windows import spread
from inferloom_calibration._work_folder import WorkFolder
from inferloom_quants import apply_types

_PROBED_WINDOWS, _PROBED_TOKENS = 4, 128


class Sizing:
    def __init__(self, source: Checkpoint, size: int, header_bytes: int, host: Host):
        """Refuses a size that cannot be met."""
        self._source, self._host = source, host
        self.probe = apply_types(source, dict.fromkeys(source.tensors, _choosing.PROBE_TYPE))
        tensors, known = self.probe.tensors, host.registry.weight_types
        self._names = [name for name, each in tensors.items() if each.type.block_size > 1]
        fixed = (each for each in tensors.values() if each.type.block_size == 1)
        self._budget = size - header_bytes - sum(_choosing.stored_bytes(t, t.type) for t in fixed)
        least = sum(
            _choosing.stored_bytes(tensors[name], _choosing.fitting_types(tensors[name], known)[0])
            for name in self._names
        )
        if least > self._budget:
            smallest = size - self._budget + least
            raise InvalidInput(
                f"No file of {source.source} fits {size:,} bytes. The smallest takes "
                f"{smallest:,}, which is size={-(-smallest // 2**20)}M rounded up."
            )

    def choose(
        self,
        round_probe: Callable[[], Mapping[str, Tensor]],
        windows: Ints,
        folder: WorkFolder,
        progress: Progress,
    ) -> Checkpoint:
        """A plain view with the chosen types. `round_probe` calibrates `probe`."""
        source, known = self._source, self._host.registry.weight_types

        def measure() -> Sequence[float]:
            rounded, done = round_probe(), iter(range(1, len(self._names) + 1))
            return measure_effects(
                source,
                {name: rounded[name] for name in self._names},
                list(windows[spread(len(windows), _PROBED_WINDOWS), :_PROBED_TOKENS]),
                self._host,
                lambda: progress("Measuring each matrix", next(done), len(self._names)),
            )

        effects = folder.kept("effects", measure)
        # A matrix that no answer depends on, such as a draft block's, counts as a usual one.
        sizes = np.array(
            [source.tensors[n].row_count * source.tensors[n].columns for n in self._names]
        )
        if (is_unused := np.isnan(effects)).any():
            effects[is_unused] = np.nanmedian(effects / sizes) * sizes[is_unused]
        options = {
            name: _choosing.options_for(source.tensors[name], effect, known)
            for name, effect in zip(self._names, effects, strict=True)
        }
        types = {name: tensor.type.name for name, tensor in self.probe.tensors.items()}
        return apply_types(source, types | _choosing.choose_types(options, self._budget))
