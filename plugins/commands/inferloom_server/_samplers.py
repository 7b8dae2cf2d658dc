"""llama-server's ways to name samplers."""

import functools
import logging
import re
from collections.abc import Collection
from typing import Any

_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "f": "tfs_z",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
    "a": "adaptive_p",
}
_ALIASES = {name.replace("_", ""): name for name in _LETTERS.values()} | {
    "nucleus": "top_p",
    "temp": "temperature",
    **dict.fromkeys(("typ", "typical", "typicalp"), "typ_p"),
    "tfs": "tfs_z",
}

_log = logging.getLogger("inferloom.server")


def sampler_names(given: Any, known: Collection[str]) -> Any:
    """llama-server's clients list all of its samplers, so one that is unknown here is skipped."""

    def canonical(name: str) -> str:
        return name if name in known else _ALIASES.get(re.sub("[-_]", "", name.lower()), name)

    if isinstance(given, str):
        are_letters = canonical(given) not in known and set(given) <= _LETTERS.keys()
        given = [_LETTERS[each] for each in given] if are_letters else re.split("[;,]", given)
    if not (isinstance(given, list) and all(isinstance(name, str) for name in given)):
        return given  # for the library to refuse
    names = dict.fromkeys(
        canonical(name.strip().replace("-", "_")) for name in given if name.strip()
    )
    if unknown := [name for name in names if name not in known]:
        _report_skipped(", ".join(unknown)[:200])
    return [name for name in names if name in known]


@functools.lru_cache(maxsize=256)
def _report_skipped(names: str) -> None:
    _log.warning("Skipping the unknown samplers %r.", names)
