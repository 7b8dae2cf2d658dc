"""Makes the reference's routers break near ties as the model did.

Where two experts rank within rounding of each other, either choice is right. But all that follows
from two different choices differs by far more than rounding, and would look like a fault.
"""

from collections.abc import Sequence
from typing import Any

import torch

from inferloom_verify._taps import Choice


class TieBreaker(torch.overrides.TorchFunctionMode):
    """In each `topk` over experts or their groups, gives the model's choice a slight lead.

    `choices` are those of the model's routers, in running order, and `margin` is the lead as a
    share of the token's largest value.
    """

    def __init__(self, choices: Sequence[Choice], margin: float):
        super().__init__()
        self.near_ties = 0
        self._choices = choices
        self._margin = margin
        self.expect(0, 0)

    def expect(self, tokens: int, later_tokens: int) -> None:
        """Get ready for a pass over `tokens`, after which the input has `later_tokens` more."""
        self._tokens, self._later_tokens = tokens, later_tokens
        self._pending = list(self._choices)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or not (args and self._pending):
            return result
        ranks, choice = args[0], self._pending[0]
        width = ranks.shape[-1]
        if ranks.numel() != self._tokens * width or width not in (choice.experts, choice.groups):
            return result
        if width == choice.experts:
            self._pending.pop(0)
        favoured = self._mask(choice).reshape(self._tokens, width, -1).any(dim=2)
        lead = self._margin * ranks.nan_to_num(neginf=0).abs().amax(dim=-1, keepdim=True)
        chosen = func(ranks + lead * favoured.view_as(ranks), *args[1:], **(kwargs or {})).indices
        is_changed = (chosen.sort().values != result.indices.sort().values).any(dim=-1)
        self.near_ties += int(is_changed.sum())
        return type(result)((ranks.gather(-1, chosen), chosen))

    def _mask(self, choice: Choice) -> torch.Tensor:
        """`[tokens, experts]`. Rows count from the end, since the last layer skips earlier ones."""
        stop = max(len(choice.ids) - self._later_tokens, 0)
        ids = torch.tensor(choice.ids[max(stop - self._tokens, 0) : stop]).long()
        mask = torch.zeros(self._tokens, choice.experts, dtype=torch.bool)
        mask[self._tokens - len(ids) :].scatter_(1, ids, True)
        return mask
