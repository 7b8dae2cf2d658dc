"""Keeps a large request from holding up a small one."""

from collections.abc import Collection

import attrs

# So that requests of a similar size batch as equals, which is what gives the most throughput.
_MUCH_LARGER = 4

# Of 512 tokens that leaves 32: still an efficient product, and a short wait for a stream.
_HEAVY_STEP_DIVISOR = 16


@attrs.define(eq=False)
class Client:
    """The tasks of one call, such as the prompts of a list. They share one place in every queue."""

    size: int = 0
    """The tokens that it has asked to have computed so far."""

    last_turn: int = 0

    credit: float = 0
    """The tokens that it may run while it is heavy."""


class Throttle:
    """A client is heavy while a much smaller one has work to do.

    The heavy ones share a little credit for each step that the others run. Work that cannot be
    split waits until its client has saved up for it.
    """

    def __init__(self, step_tokens: int):
        self._step_tokens = step_tokens
        self.share = max(1, step_tokens // _HEAVY_STEP_DIVISOR)

    def is_small(self, client: Client) -> bool:
        return client.size <= self._step_tokens

    def is_much_larger(self, client: Client, than: Client) -> bool:
        return not self.is_small(client) and client.size > _MUCH_LARGER * than.size

    def find_heavy(self, present: set[Client]) -> set[Client]:
        """Those of the clients with work that are heavy. The others need no credit, and lose it."""
        heavy = set()
        if len(present) > 1:
            smallest = min(present, key=lambda client: client.size)
            heavy = {client for client in present if self.is_much_larger(client, smallest)}
        for client in present - heavy:
            client.credit = 0
        return heavy

    def pay(self, heavy: Collection[Client]) -> None:
        for client in heavy:
            client.credit += self.share / len(heavy)
