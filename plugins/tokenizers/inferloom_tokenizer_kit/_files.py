"""A Hugging Face tokenizer's files, read the way transformers reads them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from inferloom import Vocabulary
from inferloom.errors import InferloomError, ModelFileError, UnsupportedModel
from inferloom.tokenizer import Marker
from inferloom_files import read_json_object, read_text
from inferloom_tokenizer_kit._table import (
    KEY,
    MAX_TOKENS,
    ROLES,
    TEMPLATE_KEY,
    TokenTable,
    TokenType,
)
from inferloom_tokenizer_kit._words import Step, flatten_steps

_FILE_NAMES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
)
"""The files that hold a vocabulary. Of those in a folder, the first one counts."""

Built = TypeVar("Built")


def build_tokenizer(
    vocabulary: Vocabulary,
    *,
    from_gguf: Callable[[TokenTable], Built | None],
    from_files: Callable[["TokenizerFiles"], Built | None],
) -> Built | None:
    """Call the builder for where the vocabulary is stored, which returns None for another kind."""
    if vocabulary.path is None:
        return from_gguf(TokenTable(source=vocabulary.source, metadata=vocabulary.metadata))
    files = TokenizerFiles.find(vocabulary)
    if files is None:
        return None
    with files.reading():
        return from_files(files)


@attrs.frozen(kw_only=True, slots=False)
class TokenizerFiles:
    """The file that holds the vocabulary, and the settings in the files beside it."""

    source: str
    path: Path
    overrides: Mapping[str, Any]

    @classmethod
    def find(cls, vocabulary: Vocabulary) -> "TokenizerFiles | None":
        if vocabulary.path is None:
            return None
        path = vocabulary.path
        usual = [path / name for name in _FILE_NAMES]
        others = sorted([*path.glob("*.model"), *path.glob("*.tiktoken")])
        for file in usual + others if path.is_dir() else [path]:
            if file.is_file():
                return cls(source=vocabulary.source, path=file, overrides=vocabulary.metadata)
        return None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn what goes wrong on JSON of an unexpected shape into an error that names the file."""
        try:
            yield
        except InferloomError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ModelFileError(
                f"{self.path} or the settings beside it are not laid out as a tokenizer's are "
                f"({type(error).__name__}: {error!s:.200}). Fetch the files again."
            ) from error

    @functools.cached_property
    def definition(self) -> Mapping[str, Any]:
        """The content of tokenizer.json; empty for any other file."""
        if self.path.suffix != ".json" or self.path.name.endswith("vocab.json"):
            return {}
        content = self.json(self.path.name)
        return content if isinstance(content.get("model"), dict) else {}

    @property
    def model_type(self) -> str | None:
        """That of tokenizer.json, whose early versions do not say it."""
        if not self.definition:
            return None
        model = self.definition["model"]
        implied = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
        return str(model.get("type", implied))

    def steps(self, part: str) -> list[Step]:
        return flatten_steps(self.definition.get(part))

    @property
    def lowercasing(self) -> list[Step]:
        """The normalizer, if any, that sentence-transformers puts before the tokenizer's own."""
        wanted = self.json("sentence_bert_config.json").get("do_lower_case")
        return [{"type": "Lowercase"}] if wanted else []

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        settings = self.json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= self.json("special_tokens_map.json")
        return settings

    @functools.cached_property
    def family(self) -> str:
        """transformers' class for this tokenizer, as in "t5", or else the model's type."""
        name = self.settings.get("tokenizer_class") or self.json("config.json").get("model_type")
        plain = str(name or "").lower().replace("-", "")
        return plain.removesuffix("fast").removesuffix("tokenizer")

    def json(self, name: str) -> dict[str, Any]:
        path = self.path.with_name(name)
        return read_json_object(path, ModelFileError) if path.is_file() else {}

    def table(
        self,
        tokens: Mapping[str, int] | Sequence[str],
        *,
        keys: Mapping[str, Any],
        names: Mapping[str, str | None] = {},
        types: Sequence[int] = (),
    ) -> TokenTable:
        """Join a vocabulary with the added tokens, the settings and the user's overrides.

        `keys` are GGUF's, without their prefix. They and `names`, such as `bos_token`, hold where
        the files are silent.
        """
        markers = self._markers()
        spellings, kinds = _merge_added(tokens, types, markers)
        named = {**names, **self._named_tokens()}
        found = _find_tokens(spellings, named, markers)
        for token in found.values():
            if kinds[token] in (TokenType.NORMAL, TokenType.ADDED):
                kinds[token] = TokenType.CONTROL

        values = {**keys, "tokens": spellings, "token_type": kinds}
        for name, role in ROLES.items():
            if named.get(name) in found:
                values[f"{role}_token_id"] = found[named[name]]
        end_tokens = self._end_tokens(len(spellings))
        if end_tokens is not None and "eos_token_id" in values:
            end_tokens |= {values["eos_token_id"]}
        framing, has_segments = self._framing()
        if has_segments:
            framing["add_sep_token"] = True
        metadata = {KEY + key: value for key, value in (values | framing).items()}
        metadata[TEMPLATE_KEY] = self._chat_template()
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
        return KEY + key in self.overrides

    def _markers(self) -> dict[int, Marker]:
        listed = [
            {"content": text, "id": token, "normalized": True}
            for text, token in self.json("added_tokens.json").items()
        ]
        listed += self.definition.get("added_tokens") or []
        for token, entry in (self.settings.get("added_tokens_decoder") or {}).items():
            listed.append({**entry, "id": int(token)})
        return {entry["id"]: _marker(entry, entry["id"]) for entry in listed}

    def _named_tokens(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for name, value in self.settings.items():
            if name.endswith("_token") and isinstance(value, str | dict | None):
                named[name] = _content(value)
            elif name in ("additional_special_tokens", "extra_special_tokens") and value:
                if isinstance(value, dict):
                    named |= {inner: _content(entry) for inner, entry in value.items()}
                else:
                    named[name] = [_content(entry) for entry in value]
        return named

    def _end_tokens(self, size: int) -> frozenset[int] | None:
        listed: list[Any] = []
        for name in ("config.json", "generation_config.json"):
            value = self.json(name).get("eos_token_id")
            listed += value if isinstance(value, list) else [value]
            if not all(token is None or type(token) is int for token in listed):
                raise ModelFileError(
                    f"{self.path.with_name(name)}: 'eos_token_id' must be an integer or a list "
                    f"of them, not {value!r:.80}."
                )
        tokens = frozenset(token for token in listed if token is not None and 0 <= token < size)
        return tokens or None

    def _framing(self) -> tuple[dict[str, Any], bool]:
        """The keys that say what surrounds a text, and whether a pair has two segments."""
        for step in self.steps("post_processor"):
            if step["type"] == "TemplateProcessing":
                before, after = _template_tokens(step, "single")
                between = _template_tokens(step, "pair")[1]
                has_segments = any(
                    part["type_id"] for item in step["pair"] for part in item.values()
                )
                # Unless it says something of its own, a pair is just two texts in a row.
                extra = between[len(after) :] if between[len(after) :] != before else []
                return self._framing_keys(before, after, extra), has_segments and bool(after)
            if step["type"] in ("BertProcessing", "RobertaProcessing"):
                is_bert = step["type"] == "BertProcessing"
                before, after = [step["cls"][1]], [step["sep"][1]]
                return self._framing_keys(before, after, [] if is_bert else after), is_bert
        flags = () if self.definition else ("add_bos_token", "add_eos_token")
        return {flag: self.settings[flag] for flag in flags if flag in self.settings}, False

    def _framing_keys(
        self, before: list[int], after: list[int], extra: list[int]
    ) -> dict[str, Any]:
        if len(before) > 1 or len(after) > 1:
            raise UnsupportedModel(
                f"{self.path} puts {before} before a text and {after} after it; "
                "only one token on each side is supported."
            )
        keys: dict[str, Any] = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
        for role, tokens in (("bos", before), ("eos", after), ("seperator", extra)):
            if tokens:
                keys[f"{role}_token_id"] = tokens[0]
        return keys | {"add_sep_token": bool(extra)}

    def _chat_template(self) -> Any:
        if (path := self.path.with_name("chat_template.jinja")).is_file():
            return read_text(path, ModelFileError)
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template


def _content(entry: Any) -> Any:
    return entry["content"] if isinstance(entry, dict) else entry


def _marker(entry: Mapping[str, Any], token: int) -> Marker:
    return Marker(
        text=entry["content"],
        token=token,
        control=bool(entry.get("special")),
        strips_left=bool(entry.get("lstrip")),
        strips_right=bool(entry.get("rstrip")),
        whole_word=bool(entry.get("single_word")),
        normalized=bool(entry.get("normalized")),
    )


def _merge_added(
    tokens: Mapping[str, int] | Sequence[str], types: Sequence[int], markers: Mapping[int, Marker]
) -> tuple[list[str], Any]:
    """List spellings and types by id. An id that nothing has becomes an unused token."""
    ids = list(tokens.values() if isinstance(tokens, Mapping) else range(len(tokens)))
    size = max([*ids, *markers]) + 1
    if size > MAX_TOKENS or min([*ids, *markers]) < 0:
        raise ValueError(f"token ids must be from 0 to {MAX_TOKENS - 1:,}")
    spellings = [""] * size
    for text, token in zip(tokens, ids, strict=True):
        spellings[token] = text
    kinds = np.full(size, TokenType.UNUSED, np.int32)
    kinds[ids] = types if len(types) else TokenType.NORMAL
    for token, marker in markers.items():
        spellings[token] = marker.text
        if kinds[token] not in (TokenType.UNKNOWN, TokenType.CONTROL):
            kinds[token] = TokenType.CONTROL if marker.control else TokenType.ADDED
    for token in np.flatnonzero(kinds == TokenType.UNUSED).tolist():
        spellings[token] = spellings[token] or f"[PAD{token}]"
    return spellings, kinds


def _find_tokens(
    spellings: list[str], named: Mapping[str, Any], markers: Mapping[int, Marker]
) -> dict[Any, int]:
    wanted = {text for v in named.values() for text in (v if isinstance(v, list) else [v])}
    added = {marker.text: token for token, marker in markers.items()}
    return {
        text: added[text] if text in added else spellings.index(text)
        for text in wanted.intersection(spellings)
    }


def _template_tokens(step: Step, form: str) -> list[list[int]]:
    """The tokens before, between and after the texts of a `TemplateProcessing` form."""
    groups: list[list[int]] = [[]]
    for item in step[form]:
        if "Sequence" in item:
            groups.append([])
        else:
            groups[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return groups
