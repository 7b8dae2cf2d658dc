"""GBNF's token items, which match by id. The automaton knows them only as external rules."""

import numpy as np

from inferloom_grammar._automaton import DEAD, Automaton
from inferloom_grammar._bytecode import TokenSet
from inferloom_grammar._token_index import Mask, TokenIndex


class TokenItems:
    def __init__(self, sets: tuple[TokenSet, ...], token_index: TokenIndex):
        self._token_index = token_index
        self._rules = np.array([token_set.rule for token_set in sets], np.int32)
        named = np.zeros(token_index.size, bool)
        masks = []
        for token_set in sets:
            listed = np.zeros(token_index.size, bool)
            for low, high in token_set.ids:
                listed[low : high + 1] = named[low : high + 1] = True
            mask = token_index.pack(listed ^ token_set.negated)
            masks.append(mask & ~token_index.end_mask if token_set.negated else mask)
        self._masks = np.stack(masks)
        self._named = named
        self._matched_by_text = token_index.pack(~named)
        """A token that an item names no longer matches by its text."""

    def after(self, automaton: Automaton, state: int, token: int, by_text: int) -> int:
        """The state after a token, given where its text alone leads."""
        rules = self._rules[self._masks[:, token >> 5] >> (token & 31) & 1 == 1].tobytes()
        return automaton.resume(state, rules, DEAD if self._named[token] else by_text)

    def mask(self, automaton: Automaton, state: int, by_text: Mask) -> Mask:
        mask = by_text & self._matched_by_text
        for rule, members in zip(self._rules, self._masks, strict=True):
            after = automaton.resume(state, rule.tobytes(), DEAD)
            if automaton.is_complete(after):
                mask |= members
            elif after != DEAD:
                mask |= members & ~self._token_index.end_mask
        return mask
