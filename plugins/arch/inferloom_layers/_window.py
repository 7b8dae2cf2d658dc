"""Which layers have a sliding window: from `config.json` to GGUF's keys, and from those to a layer.

Files say it in two ways: with llama.cpp's pattern, or with our list of layers for the families
whose windows llama.cpp does not know. Past `read_window` there is only `Attention.window`.
"""

from typing import Any

from inferloom import Config

_SIZE_KEY = "attention.sliding_window"
_PATTERN_KEY = "attention.sliding_window_pattern"
_LAYERS_KEY = "inferloom.window_layers"
_LAYER_TYPES = ("sliding_attention", "full_attention")
_MAX_LAYERS = 1 << 16  # so that a damaged layer count cannot make a huge list


def read_window(c: Config, index: int) -> int | None:
    size = c.integer(_SIZE_KEY, 0, minimum=0)
    if not (size and _is_windowed(c, index)):
        return None
    # An encoder's size counts both sides of a token. A window counts one, and the token itself.
    return size // 2 + 1 if c.flag("inferloom.window_spans_both_sides", False) else size


def translate_window(
    c: Config,
    *,
    default: int | None = None,
    first_layer: int | None = None,
    period: int | None = None,
) -> dict[str, Any]:
    """GGUF's keys for `sliding_window` and `layer_types`.

    `default` is the size if `config.json` has no such key; a null there means no window. Without
    `layer_types`, the window is on all layers, on those from `first_layer` on, or on all but the
    last of each `period`. Giving `period` also stores the layers as llama.cpp's pattern.
    """
    has_window = c.values.get(c.prefix + "sliding_window", default) is not None
    if period is not None:
        size = c.integer("sliding_window", default, minimum=0) if has_window else 0
        return {_SIZE_KEY: size, _PATTERN_KEY: _period(c, period)}
    if not has_window:
        return {}
    size = c.integer("sliding_window", default)
    if "layer_types" in c:
        layers = _windowed_layers(c)
    elif first_layer is not None:
        layers = list(range(first_layer, min(c.integer("num_hidden_layers"), _MAX_LAYERS)))
    else:
        return {_SIZE_KEY: size}
    return {_SIZE_KEY: size, _LAYERS_KEY: layers} if layers else {}


def _is_windowed(c: Config, index: int) -> bool:
    if _LAYERS_KEY in c:
        return index in c.numbers(_LAYERS_KEY)
    if _PATTERN_KEY not in c:
        return True
    # The pattern is a period in which one layer has full attention, or a flag for each layer.
    if isinstance(c.get(_PATTERN_KEY), int):
        full = 0 if c.flag("inferloom.period_starts_full", False) else -1
        return (index - full) % c.integer(_PATTERN_KEY) != 0
    flags = c.numbers(_PATTERN_KEY)
    if index >= len(flags):
        raise c.wrong(_PATTERN_KEY, "a period, or a flag for each layer")
    return bool(flags[index])


def _windowed_layers(c: Config) -> list[int]:
    kinds = c.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in _LAYER_TYPES for kind in kinds):
        raise c.unsupported("layer_types", f"each layer must have {' or '.join(_LAYER_TYPES)}")
    return [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]


def _period(c: Config, default: int) -> int:
    if "layer_types" not in c:
        return c.integer("sliding_window_pattern", default)
    windowed = _windowed_layers(c)
    count = len(c.get("layer_types"))
    period = 1 + next((index for index in range(count) if index not in windowed), count)
    if windowed != [index for index in range(count) if (index + 1) % period]:
        raise c.unsupported("layer_types", "full attention must come at regular intervals")
    return period
