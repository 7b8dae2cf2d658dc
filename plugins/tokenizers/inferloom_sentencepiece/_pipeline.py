"""Encoding by the `tokenizers` library, which differs from `sentencepiece` on ties and spaces."""

import base64
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferloom.errors import UnsupportedModel
from inferloom_sentencepiece import _repeats
from inferloom_sentencepiece._pieces import SPACE, PieceTokenizer
from inferloom_tokenizer_kit import Component, TokenTable, WordTokenizer, blaming_file


class PipelineTokenizer(PieceTokenizer, WordTokenizer):
    """`model` is the "model" object of tokenizer.json."""

    def __init__(
        self,
        table: TokenTable,
        normalizers: Sequence[Component],
        pre_tokenizers: Sequence[Component],
        model: Mapping[str, Any],
    ):
        super().__init__(table, normalizers, pre_tokenizers)
        self._unknown = table.token_id("unknown")
        self._is_bpe = "merges" in model
        self._compare_cuts_if(not self._is_bpe)
        with blaming_file(table.source):
            if self._is_bpe:
                self._model, self._scores = _bpe(table, model)
            else:
                self._model, self._scores = _unigram(table, model, self.control_tokens)
        # The library adds in float64, which rounds no sum of SentencePiece's float32 scores. Then
        # a run can be shortened without breaking a later tie in another way.
        self._shortens_words = (
            not self._is_bpe
            and not model.get("byte_fallback")
            and self._scores[: len(model["vocab"])].tolist() == [s for _, s in model["vocab"]]
        )

    def shorten_runs(self, text: str) -> str:
        """A run of characters that no token has is one unknown token, however long it is."""
        text = super().shorten_runs(text)
        kinds = {component["type"] for component in self.pre_tokenizers}
        if self._shortens_words and kinds <= {"WhitespaceSplit", "Metaspace"}:
            return self._unknown_run.sub(r"\1", text)
        return text

    @functools.cached_property
    def _unknown_run(self) -> re.Pattern[str]:
        known = re.escape("".join(sorted(set("".join(self.table.tokens) + SPACE))))
        return re.compile(rf"([^\s{known}]{{40}})[^\s{known}]+")

    def encode_word(self, word: str) -> list[int]:
        if self._shortens_words and len(word) > _repeats.KEPT_CHARACTERS:
            found = _repeats.encode_by_cycles(word, self._ids_and_lengths)
            if found is not None:
                if self._unknown in found:
                    self.warn_unencodable(word, dropped=False)
                return found
        ids: list[int] = []
        for token in self._model.tokenize(word):
            start, end = token.offsets
            if token.id not in self.control_tokens:
                ids.append(token.id)
            elif token.id == self._unknown:
                self.warn_unencodable(
                    word.encode()[start:end].decode(errors="ignore"), dropped=False
                )
                ids.append(token.id)
            else:  # the merges produced a control token, but text must stay text
                ids += [part.id for letter in token.value for part in self._model.tokenize(letter)]
        return ids

    def _ids_and_lengths(self, word: str) -> list[tuple[int, int]]:
        return [(token.id, len(token.value)) for token in self._model.tokenize(word)]

    def gguf_metadata(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "scores": self._scores,
            "add_space_prefix": self.adds_leading_space,
            "remove_extra_whitespaces": False,
        }
        for component in [*self.normalizers, *self.pre_tokenizers]:
            keys |= self._keys_for(component)
        return {
            f"tokenizer.ggml.{key}": value for key, value in keys.items()
        } | super().gguf_metadata()

    def _keys_for(self, component: Component) -> dict[str, Any]:
        match component:
            case (
                {"type": "Metaspace", "replacement": "▁"}
                | {"type": "Prepend", "prepend": "▁"}
                | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
                | {"type": "Split", "pattern": {"String": " "}}  # Gemma's; no space is left by then
            ):
                return {}
            case {"type": "Precompiled", "precompiled_charsmap": stored} if not self._is_bpe:
                return {"precompiled_charsmap": np.frombuffer(base64.b64decode(stored), np.uint8)}
            case {"type": "WhitespaceSplit" | "Strip"} | {
                "type": "Replace",
                "pattern": {"Regex": " {2,}"},
            } if not self._is_bpe:
                return {"remove_extra_whitespaces": True}
        raise UnsupportedModel(
            f"GGUF cannot describe the step {component!r:.200} of {self.table.source}, "
            "so the file would tokenize differently."
        )


def metaspace(scheme: str, *, split: bool) -> Component:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def _bpe(table: TokenTable, model: Mapping[str, Any]) -> tuple[Any, Any]:
    from tokenizers.models import BPE

    ids = model["vocab"]
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    merges = [(left, right) for left, right in pairs]
    # GGUF ranks the token that a merge makes rather than the merge.
    scores = np.full(len(table.tokens), -len(merges), np.float32)
    made, first = np.unique([ids[left + right] for left, right in merges], return_index=True)
    scores[made.astype(int)] = -first
    settings = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
    return BPE(ids, merges, **{key: model[key] for key in settings if model.get(key)}), scores


def _unigram(
    table: TokenTable, model: Mapping[str, Any], hidden: frozenset[int]
) -> tuple[Any, Any]:
    from tokenizers.models import Unigram

    # Rename control tokens to hold a space. No word does, so text can never be encoded to them.
    scored_pieces = [
        (f" {token}" if token in hidden else piece, score)
        for token, (piece, score) in enumerate(model["vocab"])
    ]
    scores = np.zeros(len(table.tokens), np.float32)
    scores[: len(scored_pieces)] = [score for _, score in scored_pieces]
    if model.get("unk_id") is None:
        raise ValueError("a Unigram model needs an unk_id")
    return Unigram(scored_pieces, model["unk_id"], bool(model.get("byte_fallback"))), scores
