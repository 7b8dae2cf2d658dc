"""The sampling settings that a model's maker gives under GGUF's keys."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._options.option import Option
from inferloom.errors import InvalidInput

_PREFIX = "general.sampling."
_OPTION_NAMES = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}
_KNOWN = {
    *_OPTION_NAMES.values(),
    *("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
}

_log = logging.getLogger("inferloom.loading")


def makers_defaults(
    checkpoint: Checkpoint, options: Mapping[str, Option], samplers: Mapping[str, object]
) -> dict[str, Any]:
    defaults = {}
    for key, value in {**checkpoint.sampling, **checkpoint.metadata}.items():
        if not key.startswith(_PREFIX):
            continue
        name = _OPTION_NAMES.get(short := key.removeprefix(_PREFIX), short)
        if isinstance(value, float | np.floating):
            value = float(str(np.float32(value)))  # a file's 0.6 reads back as 0.6000000238
        try:
            if name not in _KNOWN or name not in options:
                raise InvalidInput("It is no setting of a sampler here.")
            checked = options[name].checked(value)
            if name == "samplers" and (unknown := set(checked) - samplers.keys()):
                raise InvalidInput(f"No sampler is named {min(unknown)!r:.80}.")
        except InvalidInput as error:
            _log.warning("%s: its maker's %.80s is not used. %s", checkpoint.source, key, error)
        else:
            defaults[name] = checked
    return defaults
