"""ByT5 has no vocabulary: after three control tokens, each token is one byte of UTF-8."""

import json

import inferloom

FIRST_BYTE = 3
CONTROLS = {0: "<pad>", 1: "</s>", 2: "<unk>"} | {
    FIRST_BYTE + 256 + number: f"<extra_id_{number}>" for number in range(125)
}


class ByteTokenizer(inferloom.Tokenizer):
    eos_token = 1
    suffix_tokens = (eos_token,)
    end_tokens = frozenset(suffix_tokens)
    control_tokens = frozenset(CONTROLS)

    def __len__(self) -> int:
        return 256 + len(CONTROLS)

    def encode_continuation(self, text: str) -> list[int]:
        return [FIRST_BYTE + byte for byte in text.encode()]

    def token_bytes(self, token: int, *, show_special: bool = False) -> bytes:
        if token in CONTROLS:
            return CONTROLS[token].encode() if show_special else b""
        return bytes([token - FIRST_BYTE])


def load(vocabulary: inferloom.Vocabulary) -> ByteTokenizer | None:
    """Every kind is asked about every vocabulary, so return None for those of others."""
    settings = vocabulary.path and vocabulary.path / "tokenizer_config.json"
    if not settings or not settings.is_file():
        return None
    is_byt5 = json.loads(settings.read_bytes()).get("tokenizer_class") == "ByT5Tokenizer"
    return ByteTokenizer() if is_byt5 else None


@inferloom.hookimpl
def inferloom_tokenizers() -> list[inferloom.TokenizerKind]:
    return [inferloom.TokenizerKind(name="byt5", load=load)]
