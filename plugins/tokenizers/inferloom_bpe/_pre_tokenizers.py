"""The pre-tokenizers that GGUF knows by name, and their form in tokenizer.json."""

from collections.abc import Sequence

import attrs

from inferloom_tokenizer_kit import Component

HOW_TO_NAME = "overrides= and the key tokenizer.ggml.pre"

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
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)


def _llama3(digits: str, *, joins_marks: bool = False) -> str:
    letters = r"\p{L}\p{M}" if joins_marks else r"\p{L}"
    letter = f"[{letters}]" if joins_marks else letters
    words = f"(?i:{_CONTRACTION})|{_LEAD}{letter}+"
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@attrs.frozen
class PreTokenizer:
    """Each regular expression further splits the output of the one before."""

    expressions: tuple[str, ...]

    whole_words: bool = False
    """tokenizer.json's `ignore_merges`: a word that is in the vocabulary skips the merges."""

    adds_bos: bool = False

    def components(self) -> list[Component]:
        splits: list[Component] = [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
            for regex in self.expressions
        ]
        return [*splits, byte_level(use_regex=False)]


def byte_level(*, use_regex: bool, add_prefix_space: bool = False) -> Component:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


_GPT_4O = _by_case(f"(?i:{_CONTRACTION})?", _UP_TO_THREE_DIGITS)
# Each key lists a pre-tokenizer's names. `convert` writes the first.
_NAMED = {
    "gpt-2 phi-2 mpt olmo roberta-bpe jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-de "
    "jina-es modern-bert gigachat a.x-4.0 mellum exaone4 jais trillion "
    "granite-docling": PreTokenizer((_GPT2,)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_llama3(_UP_TO_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer((_llama3(_UP_TO_THREE_DIGITS),), whole_words=True),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_llama3(_UP_TO_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 domyn-edge megrez hunyuan solar-open "
    "grok-2": PreTokenizer((_llama3(_DIGIT),)),
    "qwen35": PreTokenizer((_llama3(_DIGIT, joins_marks=True),)),
    "minicpm5": PreTokenizer((_UP_TO_THREE_DIGITS, _llama3(_DIGITS)), whole_words=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "tekken pixtral": PreTokenizer((_by_case("", _DIGIT),), whole_words=True, adds_bos=True),
    "llama4 gpt-4o kanana2 talkie minimax-m2": PreTokenizer((_GPT_4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT_4O,), whole_words=True),
    "falcon": PreTokenizer((r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, _THREE_DIGITS)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            # Cased letters, except lower-case Armenian and modern Georgian, which its list omits.
            "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u2d00-\u2d2d]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"(?<!\s)\s+$",  # looking behind keeps a long run of spaces from taking quadratic time
            _CJK,
            _DIGITS,
        )
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)
    ),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, _DIGITS, _THREE_DIGITS)),
}
PRE_TOKENIZERS = {
    name: pre_tokenizer for names, pre_tokenizer in _NAMED.items() for name in names.split()
}


def gguf_name(components: Sequence[Component], whole_words: bool) -> str | None:
    """GGUF's name for a byte-level pre-tokenizer of tokenizer.json, if it has one."""
    expressions = tuple(regex for component in components for regex in _expressions(component))
    for name, pre_tokenizer in PRE_TOKENIZERS.items():
        # Llama 4's files set `ignore_merges`, but its merges give the same tokens without it.
        if pre_tokenizer.expressions == expressions and (
            pre_tokenizer.whole_words == whole_words or name == "llama4"
        ):
            return name
    return None


def _expressions(component: Component) -> list[str | None]:
    """The expressions that split as a component does; `[None]` if there are none."""
    match component:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if component.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [_DIGIT if component["individual_digits"] else _DIGITS]
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(regex)}}:
            return [regex.replace("\r", r"\r").replace("\n", r"\n")]
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": regex}}:
            return [regex] if regex.endswith(_SPACES) else [None]  # these match every character
    return [None]
