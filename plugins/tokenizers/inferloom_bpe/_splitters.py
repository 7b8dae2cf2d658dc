"""The pre-tokenizers that GGUF knows by name, and their form in tokenizer.json."""

from collections.abc import Sequence

import attrs

from inferloom_tokenizer_kit import Step

_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_THREE_DIGITS = "[0-9][0-9][0-9]"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _llama3(digits: str) -> str:
    words = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@attrs.frozen
class Splitter:
    """Each expression splits the pieces that the one before it left."""

    expressions: tuple[str, ...]

    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""

    adds_bos: bool = False

    def steps(self) -> list[Step]:
        splits: list[Step] = [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
            for regex in self.expressions
        ]
        return [*splits, byte_level(use_regex=False)]


def byte_level(*, use_regex: bool, add_prefix_space: bool = False) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


# Of the names for one splitter, the first is the one that conversion writes.
_NAMED = {
    "gpt-2 phi-2 mpt olmo roberta-bpe jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-de "
    "jina-es": Splitter((_GPT2,)),
    "llama-bpe llama3 llama-v3 falcon3": Splitter(
        (_llama3(_UP_TO_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx": Splitter((_llama3(_UP_TO_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2": Splitter((_llama3(_DIGIT),)),
    "smollm starcoder refact command-r": Splitter((_DIGIT, _GPT2)),
    "tekken pixtral": Splitter((_by_case("", _DIGIT),), whole_words=True, adds_bos=True),
    "llama4 gpt-4o": Splitter((_by_case(f"(?i:{_CONTRACTION})?", _UP_TO_THREE_DIGITS),)),
    "falcon": Splitter((r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, _THREE_DIGITS)),
    "deepseek-coder": Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Splitter(
        (
            r"[\r\n]",
            # Cased letters, less lower-case Armenian and modern Georgian, which its list omits.
            "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u2d00-\u2d2d]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"(?<!\s)\s+$",  # looking behind keeps a long run of spaces from taking quadratic time
            _CJK,
            _DIGITS,
        )
    ),
    "default": Splitter((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, _DIGITS, _THREE_DIGITS)),
}
SPLITTERS = {name: splitter for names, splitter in _NAMED.items() for name in names.split()}


def recognise(steps: Sequence[Step], whole_words: bool) -> str | None:
    """GGUF's name for a byte-level pre-tokenizer of tokenizer.json, if it has one."""
    expressions = tuple(regex for step in steps for regex in _expressions(step))
    for name, splitter in SPLITTERS.items():
        # Llama 4's files ask for whole words, and its merges reach every word without that.
        if splitter.expressions == expressions and (
            splitter.whole_words == whole_words or name == "llama4"
        ):
            return name
    return None


def _expressions(step: Step) -> list[str | None]:
    """What a step splits by; None stands for what no expression does."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [_DIGIT if step["individual_digits"] else _DIGITS]
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(regex)}}:
            return [regex.replace("\r", r"\r").replace("\n", r"\n")]
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": regex}}:
            return [regex] if regex.endswith(_SPACES) else [None]  # these match every character
    return [None]
