"""The core's options whose names a sampler plugin may claim for an option of its own."""

from collections.abc import Mapping
from typing import Any

from inferloom._options.option import Option
from inferloom._options.replies import CHAT_OPTIONS, INFILL_OPTIONS


def _text_or_ids(value: Any) -> str | tuple[Any, ...]:
    return value if isinstance(value, str) else tuple(value)


ADAPTER = Option(name="adapter", type=str, help="Which loaded adapter to apply.")

TRANSLATION_OPTIONS = (
    Option(name="source_language", type=str, help="A translator's code for the input's language."),
    Option(name="target_language", type=str, help="A translator's code for the answer's language."),
    Option(
        name="decoder_prompt",
        type=object,
        convert=_text_or_ids,
        from_text=str,
        help="How an encoder-decoder's answer starts. What it returns follows this.",
    ),
)

CLAIMABLE_OPTIONS = (*CHAT_OPTIONS, *INFILL_OPTIONS, *TRANSLATION_OPTIONS, ADAPTER)


def own_values(values: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """These options' values as the core sees them: the default, for one that a plugin claims."""
    return {
        option.name: values[option.name] if declared[option.name] is option else option.default
        for option in CLAIMABLE_OPTIONS
    }
