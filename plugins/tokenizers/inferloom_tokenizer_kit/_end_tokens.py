"""The tokens that end generation in the models that we know.

GGUF has keys for three end tokens at most, and many files leave even those out, so these are
recognized by their text.
"""

END_PIECES = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>", "<|im_end|>"),
        *("<|endoftext|>", "<|end|>", "<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>"),
    }
)
