"""The page pool against a plain record of who holds what."""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inferloom._engine.pages import PagePool, page_key, root_key
from inferloom.errors import BackendError

KEYS = [bytes([number]) for number in range(5)]


class Pool(RuleBasedStateMachine):
    @initialize(limit=st.integers(1, 6), idle_allowance=st.integers(0, 6))
    def start(self, limit, idle_allowance):
        self.pool = PagePool(
            page_size=4, limit=limit, idle_allowance=idle_allowance, reserve=self.reserve
        )
        self.reserved = 0
        self.idle_allowance = idle_allowance
        self.held = Counter()
        self.published = {}  # in the order in which they last became idle

    def reserve(self, count):
        if not self.may_grow:
            raise BackendError("There is no memory.")
        self.reserved = count

    @rule(count=st.integers(1, 3), may_grow=st.booleans())
    def allocate(self, count, may_grow):
        self.may_grow, reserved = may_grow, self.reserved
        idle = [key for key, page in self.published.items() if page not in self.held]
        free = sorted(set(range(reserved)) - {*self.held, *self.published.values()})
        room = (self.pool.limit if may_grow else reserved) - len(self.held)

        assert self.pool.make_available(count) == (count <= room)
        if count > room:
            return
        pages = {self.pool.allocate() for _ in range(count)}

        expected = set(free[:count])
        while len(expected) < count:  # idle pages are spared only up to the allowance
            if may_grow and reserved < self.pool.limit and len(idle) <= self.idle_allowance:
                expected.add(reserved)
                reserved += 1
            else:
                expected.add(self.published.pop(idle.pop(0)))
        assert (pages, self.reserved) == (expected, reserved)
        self.held.update(pages)

    def one_held(self, data):
        return data.draw(st.sampled_from(sorted(self.held)))

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def share(self, data):
        self.pool.share([page := self.one_held(data)])
        self.held[page] += 1

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release([page := self.one_held(data)])
        self.held -= Counter([page])
        for key in [key for key, its in self.published.items() if its == page]:
            self.published[key] = self.published.pop(key)

    @precondition(lambda self: self.held)
    @rule(data=st.data(), key=st.sampled_from(KEYS))
    def publish(self, data, key):
        self.pool.publish(page := self.one_held(data), key)
        if page not in self.published.values():
            self.published.setdefault(key, page)

    @rule(key=st.sampled_from(KEYS))
    def reuse(self, key):
        if (page := self.pool.find(key)) is not None:
            self.pool.share([page])
            self.held[page] += 1

    @invariant()
    def agrees_with_the_record(self):
        pool = self.pool
        assert pool.used == len(self.held) and self.reserved <= pool.limit
        assert [pool.find(key) for key in KEYS] == [self.published.get(key) for key in KEYS]
        for page, owners in self.held.items():
            assert pool.is_writable(page) == (owners == 1 and page not in self.published.values())


TestPool = Pool.TestCase


def test_a_key_depends_on_the_salt_and_on_the_encoders_input():
    origins = [(b"", []), (b"a", []), (b"", [0]), (b"\0\0\0\0", []), (b"a", [0]), (b"", [0, 0])]

    keys = {page_key(root_key(salt, encoder_input), [1, 2]) for salt, encoder_input in origins}

    assert len(keys) == len(origins)
