"""The tokens that end generation in the models that we know.

GGUF has keys for three end tokens at most, and many files leave even those out, so these are
recognized by their text.
"""

from collections.abc import Set

_HARMONY_ENDS = frozenset({"<|return|>", "<|call|>"})
END_PIECES = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>", "<|im_end|>"),
        *("<|endoftext|>", "<|end|>", "<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>"),
        *("<turn|>", "<|tool_response>"),
        *_HARMONY_ENDS,
    }
)


def known_ends(control_pieces: Set[str]) -> frozenset[str]:
    # "</s>" is not in END_PIECES, which all become control tokens: Gemma has it as an HTML tag.
    ends = (END_PIECES | {"</s>", "<eos>"}) & control_pieces
    # In gpt-oss's format, "<|end|>" closes only one of an answer's messages.
    return ends - {"<|end|>"} if ends >= _HARMONY_ENDS else ends
