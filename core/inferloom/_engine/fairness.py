"""Keeps a large request from holding up a small one."""

from collections.abc import Iterable

import attrs

# So that requests of a similar size batch as equals, which is what gives the most throughput.
_LARGER_BY = 4

# Of 512 tokens that leaves 32: still an efficient product, and a short wait for a stream.
_SHARE_OF_A_STEP = 16


@attrs.define(eq=False)
class Client:
    """The tasks of one call, such as the prompts of a list. They share one place in every queue."""

    demand: int = 0
    """The tokens that it has asked to have computed so far."""

    last_turn: int = 0


class Throttle:
    """While a client that it dwarfs has work, a client is heavy.

    All heavy clients together earn a small share of a step for each step of the others. Work that
    cannot be cut that small overdraws their credit, and they wait until it is earned back.
    """

    def __init__(self, step_tokens: int):
        self._step_tokens = step_tokens
        self.credit = self._share = max(1, step_tokens // _SHARE_OF_A_STEP)

    def is_small(self, client: Client) -> bool:
        return client.demand <= self._step_tokens

    def dwarfs(self, large: Client, small: Client) -> bool:
        return not self.is_small(large) and large.demand > _LARGER_BY * small.demand

    def heavy_among(self, clients: Iterable[Client]) -> set[Client]:
        present = set(clients)
        if len(present) < 2:
            return set()
        smallest = min(present, key=lambda client: client.demand)
        return {client for client in present if self.dwarfs(client, smallest)}

    def spend(self, token_count: int) -> None:
        self.credit -= token_count

    def earn(self) -> None:
        self.credit = min(self.credit + self._share, self._share)

    def forgive(self) -> None:
        self.credit = self._share
