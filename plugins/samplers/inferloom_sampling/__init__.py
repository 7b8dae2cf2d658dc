"""The built-in samplers, under llama.cpp's names, defaults and order."""

import inferloom
from inferloom_sampling import _bias, _dry, _filters, _limits, _mirostat, _penalties, _temperature


@inferloom.hookimpl
def inferloom_samplers() -> list[inferloom.SamplerKind]:
    return [
        _bias.KIND,
        *_limits.KINDS,
        _penalties.KIND,
        _dry.KIND,
        *_filters.KINDS,
        _temperature.KIND,
        _mirostat.KIND,
    ]
