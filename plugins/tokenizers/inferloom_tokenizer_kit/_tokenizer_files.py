"""A Hugging Face tokenizer's files, read the way transformers reads them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from inferloom.errors import ModelFileError
from inferloom.tokenizer import Marker
from inferloom_files import read_json_object, read_text
from inferloom_tokenizer_kit._added_tokens import (
    find_named_ids,
    merge_added,
    named_tokens,
    to_marker,
)
from inferloom_tokenizer_kit._components import Component, flatten
from inferloom_tokenizer_kit._languages import language_keys
from inferloom_tokenizer_kit._post_processor import find_post_processor
from inferloom_tokenizer_kit._table import (
    KEY_PREFIX,
    ROLES,
    TEMPLATE_KEY,
    TOOL_TEMPLATE_KEY,
    TokenTable,
    TokenType,
)


@attrs.frozen(kw_only=True, slots=False)
class TokenizerFiles:
    """The file that holds the vocabulary, and the settings in the files beside it."""

    source: str
    path: Path
    overrides: Mapping[str, Any]

    @functools.cached_property
    def tokenizer_json(self) -> Mapping[str, Any]:
        """The content of tokenizer.json; empty for any other file."""
        if self.path.suffix != ".json" or self.path.name.endswith("vocab.json"):
            return {}
        content = self.read_json(self.path.name)
        return content if isinstance(content.get("model"), dict) else {}

    @property
    def model_type(self) -> str | None:
        """The model's type in tokenizer.json. Early files leave it out, so it is inferred."""
        if not self.tokenizer_json:
            return None
        model = self.tokenizer_json["model"]
        implied = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
        return str(model.get("type", implied))

    def components(self, stage: str) -> list[Component]:
        """Those of tokenizer.json's "normalizer", "pre_tokenizer" or "post_processor"."""
        return flatten(self.tokenizer_json.get(stage))

    @property
    def extra_normalizers(self) -> list[Component]:
        """The normalizer, if any, that sentence-transformers puts before the tokenizer's own."""
        wanted = self.read_json("sentence_bert_config.json").get("do_lower_case")
        return [{"type": "Lowercase"}] if wanted else []

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """tokenizer_config.json, with the special_tokens_map.json of an older folder."""
        settings = self.read_json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= self.read_json("special_tokens_map.json")
        return settings

    @functools.cached_property
    def family(self) -> str:
        """transformers' class for this tokenizer, as in "t5", or else the model's type."""
        name = self.settings.get("tokenizer_class") or self.read_json("config.json").get(
            "model_type"
        )
        plain = str(name or "").lower().replace("-", "")
        return plain.removesuffix("fast").removesuffix("tokenizer")

    def read_json(self, name: str) -> dict[str, Any]:
        """A file beside the vocabulary; empty if there is none."""
        path = self.path.with_name(name)
        return read_json_object(path, ModelFileError) if path.is_file() else {}

    def make_table(
        self,
        tokens: Mapping[str, int] | Sequence[str],
        *,
        keys: Mapping[str, Any],
        names: Mapping[str, str | None] = {},
        types: Sequence[int] = (),
    ) -> TokenTable:
        """Join a vocabulary with the added tokens, the settings and the user's overrides.

        `keys` (GGUF's, without their prefix) and `names` (such as `bos_token`) are defaults for
        what the files do not say.
        """
        markers = self._markers()
        pieces, token_types = merge_added(tokens, types, markers)
        named = {**names, **named_tokens(self.settings)}
        found = find_named_ids(pieces, named, markers)
        for token in found.values():
            if token_types[token] in (TokenType.NORMAL, TokenType.ADDED):
                token_types[token] = TokenType.CONTROL

        values = {**keys, "tokens": pieces, "token_type": token_types}
        for name, role in ROLES.items():
            if named.get(name) in found:
                values[f"{role}_token_id"] = found[named[name]]
        end_tokens = self._end_tokens(len(pieces))
        if end_tokens is not None and "eos_token_id" in values:
            end_tokens |= {values["eos_token_id"]}
        special_keys, has_segments = self._special_token_keys()
        metadata = {KEY_PREFIX + key: value for key, value in (values | special_keys).items()}
        templates = self._chat_templates()
        metadata[TEMPLATE_KEY] = templates.get("default")
        if "tool_use" in templates:
            metadata[TOOL_TEMPLATE_KEY] = templates["tool_use"]
        overridden = {
            name for name, role in ROLES.items() if self.is_overridden(f"{role}_token_id")
        }
        return TokenTable(
            source=self.source,
            metadata=metadata | dict(self.overrides),
            markers=markers,
            named_tokens={name: v for name, v in named.items() if v and name not in overridden},
            end_tokens=end_tokens,
            has_segments=has_segments,
        )

    def is_overridden(self, key: str) -> bool:
        return KEY_PREFIX + key in self.overrides

    def _markers(self) -> dict[int, Marker]:
        listed = [
            {"content": text, "id": token, "normalized": True}
            for text, token in self.read_json("added_tokens.json").items()
        ]
        listed += self.tokenizer_json.get("added_tokens") or []
        for token, entry in (self.settings.get("added_tokens_decoder") or {}).items():
            listed.append({**entry, "id": int(token)})
        return {entry["id"]: to_marker(entry, entry["id"]) for entry in listed}

    def _end_tokens(self, size: int) -> frozenset[int] | None:
        listed: list[Any] = []
        for name in ("config.json", "generation_config.json"):
            value = self.read_json(name).get("eos_token_id")
            listed += value if isinstance(value, list) else [value]
            if not all(token is None or type(token) is int for token in listed):
                raise ModelFileError(
                    f"{self.path.with_name(name)}: 'eos_token_id' must be an integer or a list "
                    f"of them, not {value!r:.80}."
                )
        tokens = frozenset(token for token in listed if token is not None and 0 <= token < size)
        return tokens or None

    def _special_token_keys(self) -> tuple[dict[str, Any], bool]:
        """The keys that say which tokens surround a text, and whether a pair has two segments."""
        if keys := language_keys(self.family, self.settings):
            return keys, False
        if post_processor := find_post_processor(self.components("post_processor")):
            return post_processor.gguf_keys(self.path), post_processor.has_segments
        flags = () if self.tokenizer_json else ("add_bos_token", "add_eos_token")
        return {flag: self.settings[flag] for flag in flags if flag in self.settings}, False

    def _chat_templates(self) -> dict[str, Any]:
        """By name. As in transformers, files of their own win over those in the settings."""
        paths = {
            name: self.path.with_name("additional_chat_templates") / f"{name}.jinja"
            for name in ("default", "tool_use")
        }
        if (main := self.path.with_name("chat_template.jinja")).is_file():
            paths["default"] = main
        in_files = {
            name: read_text(path, ModelFileError) for name, path in paths.items() if path.is_file()
        }
        if "default" in in_files:
            return in_files
        # A multimodal model keeps its template in its processor's file.
        key = "chat_template"
        stored = self.settings.get(key) or self.read_json(f"{key}.json").get(key)
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        return (stored if isinstance(stored, dict) else {"default": stored}) | in_files
