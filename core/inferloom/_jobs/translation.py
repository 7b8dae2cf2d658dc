"""What an encoder-decoder's two stacks start with: languages, forced tokens and a prompt."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from inferloom._jobs.setup import Prompt, Setup
from inferloom._options.claimable import TRANSLATION_OPTIONS
from inferloom.errors import InvalidInput
from inferloom.tokenizer import LanguageTokens


class DecoderStart(NamedTuple):
    tokens: list[int]

    forced: int = 0
    """How many of them count towards a beam's length, since transformers generates them."""


def source_tokens(
    setup: Setup, own: Mapping[str, Any], prompt: Prompt, ids: list[int]
) -> list[int]:
    """Put the languages around a text's `ids`."""
    if (languages := _languages(setup, own)) is None:
        return ids
    tokenizer = setup.tokenizer
    if languages[:2] == (tokenizer.prefix_tokens, tokenizer.suffix_tokens):
        return ids
    if not isinstance(prompt, str):
        raise InvalidInput("These languages go around a text, so give one, not token ids.")
    text = ids[len(tokenizer.prefix_tokens) : len(ids) - len(tokenizer.suffix_tokens)]
    return setup.ids([*languages.before, *text, *languages.after])


def decoder_start(setup: Setup, own: Mapping[str, Any]) -> DecoderStart | None:
    """None for a model without an encoder."""
    if not setup.info.is_encoder_decoder:
        if given := [each.name for each in TRANSLATION_OPTIONS if own[each.name] is not None]:
            raise InvalidInput(f"{given[0]} is for encoder-decoders, and this model is none.")
        return None
    languages = _languages(setup, own) or LanguageTokens((), ())
    start = setup.start_token if languages.start is None else languages.start
    first = setup.decoder_rules.first_token if languages.first is None else languages.first
    forced = [] if first is None else [first]
    prompt = own["decoder_prompt"] or ()
    if isinstance(prompt, str):
        setup.refuse_far_too_long(prompt)
        prompt = setup.tokenizer.encode_target(prompt)
    tokens = setup.ids([start, *forced, *prompt])
    setup.check_decoder_fits(len(tokens), "Shorten decoder_prompt.")
    return DecoderStart(tokens, forced=0 if prompt else len(forced))


def _languages(setup: Setup, own: Mapping[str, Any]) -> LanguageTokens | None:
    source, target = own["source_language"], own["target_language"]
    if (source is None and target is None) or not setup.info.is_encoder_decoder:
        return None
    return setup.tokenizer.language_tokens(source, target)
