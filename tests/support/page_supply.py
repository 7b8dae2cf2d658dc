"""Memory for a page pool, without a backend."""

import math

from inferloom._engine.pages import Keep, Supply
from inferloom.errors import BackendError


class CountingSupply(Supply):
    """Refuses to grow past `refuses_past`, and advises against growing past `has_room_for`."""

    def __init__(self, most_pages, idle_pages):
        self.most_pages = most_pages
        self.allowances = {Keep.SPARE: 0, Keep.BRIEF: idle_pages // 2, Keep.LONG: idle_pages}
        self.reserved = self.refusals = 0
        self.refuses_past = self.has_room_for = math.inf

    def reserve(self, count):
        assert self.reserved < count <= self.most_pages
        if count > self.refuses_past:
            self.refusals += 1
            raise BackendError("There is no memory.")
        self.reserved = count

    def has_room(self, count):
        return self.reserved + count <= self.has_room_for

    def idle_allowance(self, keep):
        return self.allowances[keep]
