"""The special tokens that tokenizer.json's post-processor puts around a text, or a pair."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from inferloom.errors import UnsupportedModel
from inferloom_tokenizer_kit._components import Component


@attrs.frozen(kw_only=True)
class PostProcessor:
    before: list[int]
    after: list[int]

    separator: list[int]
    """What stands between the texts of a pair, besides the first one's `after`."""

    has_segments: bool
    """Whether the second text of a pair is in segment 1."""

    def gguf_keys(self, path: Path) -> dict[str, Any]:
        if len(self.before) > 1 or len(self.after) > 1:
            raise UnsupportedModel(
                f"{path} puts {self.before} before a text and {self.after} after it; "
                "only one token on each side is supported."
            )
        keys: dict[str, Any] = {
            "add_bos_token": bool(self.before),
            "add_eos_token": bool(self.after),
        }
        roles = {"bos": self.before, "eos": self.after, "seperator": self.separator}
        keys |= {f"{role}_token_id": tokens[0] for role, tokens in roles.items() if tokens}
        return keys | {"add_sep_token": bool(self.separator) or self.has_segments}


def find_post_processor(components: Iterable[Component]) -> PostProcessor | None:
    """Read the first component that adds tokens."""
    for component in components:
        if component["type"] == "TemplateProcessing":
            before, after = _template_tokens(component, "single")
            separator = _template_tokens(component, "pair")[1][len(after) :]
            type_ids = [part["type_id"] for item in component["pair"] for part in item.values()]
            return PostProcessor(
                before=before,
                after=after,
                # The default template for a pair just repeats that for one text: ignore it.
                separator=[] if separator == before else separator,
                has_segments=any(type_ids) and bool(after),
            )
        if component["type"] in ("BertProcessing", "RobertaProcessing"):
            is_bert = component["type"] == "BertProcessing"
            before, after = [component["cls"][1]], [component["sep"][1]]
            return PostProcessor(
                before=before, after=after, separator=[] if is_bert else after, has_segments=is_bert
            )
    return None


def _template_tokens(component: Component, form: str) -> list[list[int]]:
    """The tokens before, between and after the texts of a `TemplateProcessing` form."""
    groups: list[list[int]] = [[]]
    for item in component[form]:
        if "Sequence" in item:
            groups.append([])
        else:
            groups[-1] += component["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return groups
