"""Temperature, fixed or following the entropy, and greedy decoding."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom_sampling._shared import LARGEST_FACTOR, ShallowSampler, drop_banned, entropy

# A lower temperature would change no draw, and could overflow float32.
_MIN_TEMPERATURE = 1e-12


class Greedy(ShallowSampler):
    greedy = True


@attrs.define
class Temperature(ShallowSampler):
    temperature: float

    def apply(self, logits: Logits) -> None:
        _divide(logits, self.temperature)


@attrs.define
class DynamicTemperature(ShallowSampler):
    """The temperature rises with the entropy of the distribution."""

    lowest: float
    highest: float
    exponent: float

    def apply(self, logits: Logits) -> None:
        drop_banned(logits)
        if len(logits) > 1:
            relative_entropy = min(entropy(logits) / math.log(len(logits)), 1.0)
            _divide(
                logits, self.lowest + (self.highest - self.lowest) * relative_entropy**self.exponent
            )


def _divide(logits: Logits, temperature: float) -> None:
    logits.values -= logits.values.max()
    logits.values /= np.float32(max(temperature, _MIN_TEMPERATURE))


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    temperature, spread = options["temperature"], options["dynatemp_range"]
    if temperature <= 0:
        return Greedy()
    if spread > 0:
        return DynamicTemperature(
            max(0.0, temperature - spread), temperature + spread, options["dynatemp_exponent"]
        )
    return None if temperature == 1 else Temperature(temperature)


KIND = SamplerKind(
    name="temperature",
    order=1000,
    shapes_draw=True,
    create=_create,
    options=(
        Option(
            name="temperature",
            help="Higher is more random; 0 or less always takes the likeliest token.",
            type=float,
            default=0.8,
            maximum=LARGEST_FACTOR,
            flags=("--temp",),
        ),
        Option(
            name="dynatemp_range",
            help="Let the temperature move this far each way with the entropy; 0 is off.",
            type=float,
            default=0.0,
            minimum=0,
            maximum=LARGEST_FACTOR,
        ),
        Option(
            name="dynatemp_exponent",
            help="The power of the relative entropy that sets a dynamic temperature.",
            type=float,
            default=1.0,
            minimum=0,
            flags=("--dynatemp-exp",),
        ),
    ),
)
