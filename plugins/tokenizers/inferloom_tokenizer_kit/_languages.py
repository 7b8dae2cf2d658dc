"""The language codes of translators' vocabularies, and where each family puts them."""

import re
from collections.abc import Mapping
from typing import Any

from inferloom.errors import InvalidInput, suggest
from inferloom.tokenizer import LanguageTokens
from inferloom_tokenizer_kit._table import TokenTable

_PLACE_KEY, _SOURCE_KEY = "language_place", "source_language"
_CODE = re.compile(r"([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})|>>(.+)<<")
_FAMILIES = {
    "mbart": ("after", "en_XX"),
    "mbart50": ("before", "en_XX"),
    "nllb": ("before", "eng_Latn"),
}
_SHOWN = 12


def language_keys(family: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """From a tokenizer's class and tokenizer_config.json. Empty if it has no source language."""
    if family not in _FAMILIES:
        return {}
    place, source = _FAMILIES[family]
    return {
        _PLACE_KEY: "after" if settings.get("legacy_behaviour") else place,
        _SOURCE_KEY: settings.get("src_lang") or source,
        "add_bos_token": False,
        "add_eos_token": True,
    }


class Languages:
    """The source's code stands "before" or "after" its text. Marian's names the "target"."""

    def __init__(self, table: TokenTable, ending: tuple[int, ...]):
        self._place = table.config.choice(_PLACE_KEY, ("before", "after", "target"))
        self._usual_source, self._ending = table.config.get(_SOURCE_KEY), ending
        found = ((_CODE.fullmatch(piece), token) for token, piece in enumerate(table.tokens))
        self.codes = {code[1] or code[2]: token for code, token in found if code}

    @classmethod
    def of(cls, table: TokenTable, ending: tuple[int, ...]) -> "Languages | None":
        return cls(table, ending) if _PLACE_KEY in table.config else None

    def tokens(self, source: str | None, target: str | None) -> LanguageTokens:
        goal = None if target is None else self._token(target)
        if self._place == "target":
            if source is not None:
                raise InvalidInput("This model is not told its source language. Leave that out.")
            return LanguageTokens(() if goal is None else (goal,), self._ending)
        own = self._token(self._usual_source if source is None else source)
        if self._place == "before":
            return LanguageTokens((own,), self._ending, first=goal)
        return LanguageTokens((), (*self._ending, own), start=goal)

    def _token(self, code: str) -> int:
        if code not in self.codes:
            shown = ", ".join(list(self.codes)[:_SHOWN]) + (", ..." * (len(self.codes) > _SHOWN))
            raise InvalidInput(
                f"This model has no language {code!r:.40}.{suggest(str(code)[:40], self.codes)} "
                f"Its codes are: {shown or 'none, since it has one direction'}."
            )
        return self.codes[code]
