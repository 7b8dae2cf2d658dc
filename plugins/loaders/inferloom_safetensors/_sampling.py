"""The settings of a folder's generation_config.json, under GGUF's keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from inferloom import Config
from inferloom.errors import ModelFileError
from inferloom_files import read_json_object

_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_BEAM_KEYS = ("length_penalty", "early_stopping")
_UNSET_MAX_LENGTH = 20  # what transformers wrote for a model that had none


def sampling_keys(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    path, is_encoder_decoder = folder / "generation_config.json", config.get("is_encoder_decoder")
    given: Mapping[str, Any] = {}
    if path.is_file():
        given = read_json_object(path, ModelFileError)
    elif is_encoder_decoder:  # older than that file
        path, given = folder / "config.json", config
    c = Config(source=str(path), values=given)
    found = {key: c.get(name) for name, key in _KEYS.items()}
    if c.get("do_sample") is False:
        found["temp"] = 0.0
    if c.get("repetition_penalty", 1) != 1:
        found["penalty_last_n"] = -1  # transformers looks at the whole sequence
    found["no_repeat_ngram_size"] = c.get("no_repeat_ngram_size") or None
    if is_encoder_decoder:
        found |= _decoder_keys(c)
    return {f"general.sampling.{key}": value for key, value in found.items() if value is not None}


def _decoder_keys(c: Config) -> dict[str, Any]:
    keys = {
        "decoder.first_token": c.get("forced_bos_token_id"),
        "decoder.ends_at_limit": "forced_eos_token_id" in c or None,
        "decoder.renormalizes": c.flag("renormalize_logits", False) or None,
        "decoder.banned_tokens": _banned_tokens(c),
        **_lengths(c),
    }
    if (beams := c.integer("num_beams", 1)) > 1:
        keys |= {"beams": beams, **{key: c.get(key) for key in _BEAM_KEYS}}
    return keys


def _lengths(c: Config) -> dict[str, int | None]:
    """Our limits count only the answer. transformers' count the tokens that it forces too."""
    opening, closing = int("forced_bos_token_id" in c), int("forced_eos_token_id" in c)
    least = c.integer("min_new_tokens", c.integer("min_length", 0, minimum=0) - 1, minimum=-1)
    length = c.integer("max_length", _UNSET_MAX_LENGTH)
    most = c.integer("max_new_tokens", 0 if length == _UNSET_MAX_LENGTH else length - 1, minimum=0)
    return {
        "min_tokens": max(0, least - opening) or None,
        "max_tokens": max(1, most - opening - closing) if most else None,
    }


def _banned_tokens(c: Config) -> Any:
    words = c.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(isinstance(w, list) and len(w) == 1 for w in words):
        raise c.unsupported("bad_words_ids", "only single tokens can be banned")
    tokens = [token for (token,) in words]
    if "suppress_tokens" in c and c.get("suppress_tokens") != []:
        tokens += map(int, c.numbers("suppress_tokens"))
    if not all(type(token) is int and 0 <= token < 1 << 31 for token in tokens):
        raise c.wrong("bad_words_ids", "lists of token ids")
    return np.array(tokens, np.int32) if tokens else None
