"""The generation settings that a model's maker gives under GGUF's keys."""

import logging
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._checkpoint.config import Config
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
    *("beams", "length_penalty", "early_stopping", "no_repeat_ngram_size"),
    *("min_tokens", "max_tokens"),
}
_RULES = "decoder."

_log = logging.getLogger("inferloom.loading")


@attrs.frozen(kw_only=True)
class DecoderRules:
    """What an encoder-decoder's maker fixes for every answer."""

    first_token: int | None = None
    banned: tuple[int, ...] = ()

    ends_at_limit: bool = False
    """Whether a beam that reaches `max_tokens` is scored as if an end token followed."""

    renormalizes: bool = False
    """Whether beams' log-probabilities are taken again after the samplers."""


def makers_rules(checkpoint: Checkpoint) -> DecoderRules:
    values = {**checkpoint.sampling, **checkpoint.metadata}
    c = Config(source=checkpoint.source, values=values, prefix=_PREFIX + _RULES)
    return DecoderRules(
        first_token=c.integer("first_token", minimum=0) if "first_token" in c else None,
        banned=tuple(map(int, c.numbers("banned_tokens"))) if "banned_tokens" in c else (),
        ends_at_limit=c.flag("ends_at_limit", False),
        renormalizes=c.flag("renormalizes", False),
    )


def makers_defaults(
    checkpoint: Checkpoint, options: Mapping[str, Option], samplers: Mapping[str, object]
) -> dict[str, Any]:
    defaults = {}
    for key, value in {**checkpoint.sampling, **checkpoint.metadata}.items():
        if not key.startswith(_PREFIX) or key.startswith(_PREFIX + _RULES):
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
