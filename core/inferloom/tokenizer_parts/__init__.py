"""What tokenizers are built from. Only the built-in tokenizer plugins should import these."""
