"""The generation options that belong to no sampler."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from inferloom._options.claimable import CLAIMABLE_OPTIONS
from inferloom._options.option import Option
from inferloom.errors import PluginError
from inferloom.sampling import SamplerKind

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else tuple(value)
    if len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"it takes at most {MAX_STOP_STRINGS} strings")
    if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in strings):
        raise ValueError(f"each must be a string of 1 to {MAX_STOP_LENGTH} characters")
    return strings


def _sampler_names(value: Any) -> tuple[str, ...]:
    parts = value.replace(",", ";").split(";") if isinstance(value, str) else list(value)
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("it must be a list of names")
    names = tuple(part.strip().replace("-", "_") for part in parts if part.strip())
    if len(set(names)) < len(names):
        raise ValueError("a name stands twice")
    return names


def _early_stopping(value: Any) -> bool | str:
    if value is True or value is False or value == "never":
        return value if isinstance(value, bool) else "never"
    raise ValueError('it must be true, false or "never"')


def _variables(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError("it must map names to values")
    return dict(value)


def _flag(name: str, help: str, default: bool = False) -> Option:
    return Option(name=name, type=bool, default=default, help=help)


CORE_OPTIONS = (
    Option(
        name="max_tokens",
        type=int,
        minimum=0,
        help="The most tokens to generate; by default, to the end of the context.",
    ),
    Option(name="seed", type=int, help="Makes random draws repeatable."),
    Option(
        name="stop",
        type=list,
        default=(),
        convert=_stop_strings,
        help="End the text just before this string.",
    ),
    _flag("ignore_eos", "Never choose an end token."),
    Option(
        name="logprobs",
        type=int,
        minimum=0,
        maximum=1000,
        help="Report each token's log-probability, and this many of the likeliest tokens.",
    ),
    _flag("prompt_logprobs", "Report the prompt's log-probabilities too."),
    Option(name="n", type=int, minimum=1, maximum=128, help="How many answers to give."),
    Option(name="beams", type=int, minimum=1, maximum=128, help="Search with this many beams."),
    Option(
        name="length_penalty",
        type=float,
        default=1.0,
        minimum=-16,
        maximum=16,
        help="A beam's score is its log-probability over its length to this power.",
    ),
    Option(
        name="early_stopping",
        type=object,
        default=False,
        convert=_early_stopping,
        from_text=lambda text: {"true": True, "false": False}.get(text.lower(), text),
        help="When beam search ends: true, false or never, as in transformers.",
    ),
    Option(
        name="samplers",
        type=object,
        convert=_sampler_names,
        from_text=str,
        help="The samplers to use, in order, such as 'top_k;temperature'.",
    ),
    Option(
        name="template_variables",
        type=dict,
        convert=_variables,
        from_text=json.loads,
        flags=("--chat-template-kwargs",),
        help='Extra variables for the chat template, such as {"enable_thinking": false}.',
    ),
    _flag("parse_special", "Let the prompt's text spell control tokens."),
    _flag("show_special", "Write control tokens into the text."),
    _flag("speculate", "Guess tokens with the draft, or from earlier text. No answer changes."),
    _flag("reuse_prefix", "Share the cache with prompts that start alike.", default=True),
)


def declared_options(samplers: Iterable[tuple[int, SamplerKind]]) -> Mapping[str, Option]:
    """The core's options and the samplers', which come with their precedence, highest first."""
    options = {option.name: option for option in CORE_OPTIONS}
    precedence_of: dict[str, int] = {}
    for precedence, kind in samplers:
        for option in kind.options:
            if option.name not in options:
                options[option.name], precedence_of[option.name] = option, precedence
            is_outranked = precedence < precedence_of.get(option.name, precedence)
            if options[option.name] is not option and not is_outranked:
                raise PluginError(
                    f"The sampler {kind.name!r} declares the option {option.name!r}, "
                    "which is already taken."
                )
    for option in CLAIMABLE_OPTIONS:
        options.setdefault(option.name, option)
    return options


def without_lost_options(kind: SamplerKind, declared: Mapping[str, Option]) -> SamplerKind:
    """Where another plugin has won an option's name, the sampler sees its own default."""
    lost = {each.name: each.default for each in kind.options if declared[each.name] is not each}
    if not lost:
        return kind
    instructions, holds_answer = kind.instructions, kind.holds_answer
    return attrs.evolve(
        kind,
        options=tuple(each for each in kind.options if each.name not in lost),
        create=lambda values, context: kind.create({**values, **lost}, context),
        instructions=instructions and (lambda values: instructions({**values, **lost})),
        holds_answer=holds_answer and (lambda values, form: holds_answer({**values, **lost}, form)),
    )
