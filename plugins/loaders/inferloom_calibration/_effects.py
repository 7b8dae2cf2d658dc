"""Measures how much each matrix's rounding error changes what the model gives."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from inferloom import Checkpoint, Tensor
from inferloom.arrays import Bytes, Floats, Ints
from inferloom_calibration._late_weights import with_late_weights
from inferloom_calibration._running import Host, Loaded, StagedModel, Values
from inferloom_calibration._stages import Stage


def divergence(model: StagedModel, expected: Sequence[Floats], found: Sequence[Floats]) -> float:
    """The mean KL divergence of logits, or of any other output the squared error's share."""
    pairs = zip(expected, found, strict=True)
    if model.outputs.logits is None:
        return float(np.mean([np.square(b - a).sum() / np.square(a).sum() for a, b in pairs]))
    logs = ((_log_softmax(a), _log_softmax(b)) for a, b in pairs)
    return float(np.mean([np.einsum("ij,ij->i", np.exp(a), a - b).mean() for a, b in logs]))


def measure_effects(
    source: Checkpoint,
    rounded: Mapping[str, Tensor],
    windows: Sequence[Ints],
    host: Host,
    advance: Callable[[], None],
) -> list[float]:
    """The divergence with only one matrix rounded, for each of `rounded`. NaN for an unused one.

    The others are floats, since rounding their inputs to 8 bits would drown so small an effect.
    """
    half = host.registry.weight_types["F16"]
    exact = {
        name: tensor.converted(half)
        if tensor.type.block_size > 1 or not tensor.type.quantize
        else tensor
        for name, tensor in source.tensors.items()
    }
    checkpoint, matrices = with_late_weights(source, exact)
    model, length = StagedModel(checkpoint, host), max(map(len, windows))
    effects = dict.fromkeys(rounded, float("nan"))
    waiting = {matrices[name]: name for name in rounded}
    with model.loaded(model.stages, length) as whole:

        def finish(
            first: int, start: list[Values], changed: Mapping[Stage, Loaded]
        ) -> list[Floats]:
            results = []
            for window, values in zip(windows, start, strict=True):
                for stage in model.stages[first:]:
                    values = changed.get(stage, whole).run(stage, window, values)
                results.append(values[model.result])
            return results

        values: list[Values] = [{} for _ in windows]
        expected = finish(0, values, {})
        for index, stage in enumerate(model.stages):
            for matrix in [each for each in waiting if each in stage.matrices]:
                name, original = waiting.pop(matrix), matrix.current
                matrix.current = _with_error_of(original, rounded[name])
                users = [each for each in model.stages if matrix in each.matrices]
                with model.loaded(users, length) as changed:
                    found = finish(index, values, dict.fromkeys(users, changed))
                matrix.current = original
                effects[name] = divergence(model, expected, found)
                advance()
            values = [whole.run(stage, *pair) for pair in zip(windows, values, strict=True)]
    return list(effects.values())


def _with_error_of(original: Tensor, rounded: Tensor) -> Tensor:
    """Doubled, so that it stands out from the rounding of a 16-bit type."""
    quantize = original.type.quantize
    assert quantize is not None

    def read(start: int, stop: int) -> Bytes:
        return quantize(2 * rounded.floats(start, stop) - original.floats(start, stop))

    return attrs.evolve(original, read=read)


def _log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
