"""The tokens that end generation, and those that mark a gap to fill, in the models that we know.

GGUF has keys for three end tokens at most, and many files leave even those out, so these are
recognized by their text.
"""

from collections.abc import Set

END_PIECES = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>", "<|im_end|>"),
        *("<|endoftext|>", "<|end|>", "<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>"),
        *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>"),
        *("<end_of_utterance>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|ifm|im_end|>"),
    }
)

INFILL_PIECES = {
    "prefix": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
        *("<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
    ),
    "suffix": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
        *("<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
    ),
    "middle": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
        *("<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"),
    ),
    "padding": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "repository": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "file": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
INFILL_KEYS = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "padding": ("fim_pad",),
    "repository": ("fim_rep",),
    "file": ("fim_sep",),
}
"""GGUF's names for these roles, the current one first."""

ENDING_ROLES = ("padding", "repository", "file")
"""After one of these, a code model would go on to invent the next file."""


def known_ends(control_pieces: Set[str]) -> frozenset[str]:
    # "</s>" is not in END_PIECES, which all become control tokens: Gemma has it as an HTML tag.
    ends = (END_PIECES | {"</s>", "<eos>"}) & control_pieces
    # In gpt-oss's and Solar's formats, "<|end|>" closes only one of an answer's messages.
    has_messages = ends >= {"<|return|>", "<|call|>"} or ends >= {"<|flush|>", "<|calls|>"}
    return ends - {"<|end|>"} if has_messages else ends
