"""tiktoken files: a token in base64 and its rank on each line, and nothing else."""

import binascii
import re
from pathlib import Path

import attrs

from inferloom.errors import ModelFileError
from inferloom_bpe._merges import to_symbols
from inferloom_files import open_text, read_text


@attrs.frozen(kw_only=True)
class Family:
    """What a tiktoken file does not say, as its publisher has it in code."""

    pre_tokenizer: str
    specials: list[str]


def is_tiktoken(path: Path) -> bool:
    try:
        with open_text(path, ModelFileError) as reader:
            return re.match(r"\s*[A-Za-z0-9+/]+=* \d+\s", reader.read(256)) is not None
    except ModelFileError:
        return False


def read_ranks(path: Path) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(read_text(path, ModelFileError).split("\n"), 1):
        if fields := line.split():
            try:
                token, rank = fields
                ranks[to_symbols(binascii.a2b_base64(token, strict_mode=True))] = int(rank)
            except ValueError:
                raise ModelFileError(
                    f"{path}, line {number}: expected a token in base64 and its rank, "
                    f"not {line!r:.60}."
                ) from None
    return ranks


def identify(ranks: dict[str, int]) -> Family | None:
    """Recognize Meta's vocabularies by their size and one of their tokens."""
    match len(ranks), ranks.get("Hello"):
        case 128_000, 9906:
            return Family(pre_tokenizer="llama-bpe", specials=_bracketed(_llama3_specials()))
        case 200_000, 19873:
            return Family(pre_tokenizer="llama4", specials=_bracketed(_llama4_specials()))
    return None


def _llama3_specials() -> list[str]:
    return [
        *("begin_of_text", "end_of_text", *_reserved("", 0, 2), "finetune_right_pad_id"),
        *("step_id", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"),
        *("image", *_reserved("", 2, 246)),
    ]


def _llama4_specials() -> list[str]:
    text, vision = "text_post_train_", "vision_"
    return [
        *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
        *("header_start", "header_end", "eom", "eot", "step", *_reserved(text, 0, 6)),
        *("python_start", "python_end", "finetune_right_pad", *_reserved(text, 8, 69)),
        *("image_start", "image_end", *_reserved(vision, 0, 2)),
        *("tile_x_separator", "tile_y_separator", *_reserved(vision, 2, 6)),
        *("image", *_reserved(vision, 6, 7), "patch", *_reserved(vision, 7, 1048)),
        *(*_reserved("reasoning_", 0, 8), "reasoning_thinking_start", "reasoning_thinking_end"),
        *_reserved("", 0, 904),
    ]


def _reserved(group: str, start: int, stop: int) -> list[str]:
    return [f"{group}reserved_special_token_{number}" for number in range(start, stop)]


def _bracketed(names: list[str]) -> list[str]:
    return [f"<|{name}|>" for name in names]
