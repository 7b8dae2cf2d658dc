"""How SentencePiece writes spaces and raw bytes."""

from inferloom_tokenizer_kit import TableTokenizer, TokenTable, TokenType, raw_bytes

SPACE = "▁"
BYTE_PIECES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class PieceTokenizer(TableTokenizer):
    def _compare_cuts_if(self, is_unigram: bool) -> None:
        self.cuts_to_compare = max(map(len, self.table.tokens)) if is_unigram else 0

    def piece_bytes(self, piece: str, token: int) -> bytes:
        return BYTE_PIECES.get(piece) or self.added_bytes(piece)

    def added_bytes(self, piece: str) -> bytes:
        return raw_bytes(piece.replace(SPACE, " "))


def with_byte_types(table: TokenTable) -> TokenTable:
    """Mark the byte tokens as BYTE, which tokenizer.json and early GGUF files do not."""
    types = table.types.copy()
    types[[token for token, piece in enumerate(table.tokens) if piece in BYTE_PIECES]] = (
        TokenType.BYTE
    )
    return table.with_values(token_type=types)
