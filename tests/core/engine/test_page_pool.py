"""The page pool against a plain record of who holds what."""

from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inferloom._engine.pages import Keep, PagePool, page_key, root_key
from support.page_supply import CountingSupply

KEYS = [bytes([number]) for number in range(5)]


class Pool(RuleBasedStateMachine):
    @initialize(limit=st.integers(1, 6), extra=st.integers(0, 3), idle_pages=st.integers(0, 6))
    def start(self, limit, extra, idle_pages):
        self.supply = CountingSupply(limit + extra, idle_pages)
        self.pool = PagePool(page_size=4, limit=limit, supply=self.supply)
        self.held = Counter()
        self.published = {}  # in the order in which they last became idle
        self.keep = {}

    @rule(count=st.integers(1, 3), may_grow=st.booleans(), room=st.booleans(), alone=st.booleans())
    def allocate(self, count, may_grow, room, alone):
        supply, reserved = self.supply, self.supply.reserved
        supply.refuses_past, supply.has_room_for = 99 * may_grow, 99 * room
        idle = {keep: [] for keep in Keep}
        for key, page in self.published.items():
            idle[self.keep[key]] += [key] * (page not in self.held)
        free = sorted(set(range(reserved)) - {*self.held, *self.published.values()})
        most = min(self.pool.limit, supply.most_pages if may_grow and (room or alone) else reserved)

        assert self.pool.make_available(count, 0, alone) == (count <= most - len(self.held))
        if count > most - len(self.held):
            return
        pages = {self.pool.allocate() for _ in range(count)}

        expected = set(free[:count])
        while len(expected) < count:  # idle pages are spared only up to their allowances
            surplus = [keep for keep in Keep if len(idle[keep]) > supply.allowances[keep]]
            present = [keep for keep in Keep if idle[keep]]
            if not present or (may_grow and room and reserved < supply.most_pages and not surplus):
                expected.add(reserved)
                reserved += 1
            else:
                expected.add(self.published.pop(idle[min(surplus or present)].pop(0)))
        assert (pages, supply.reserved) == (expected, reserved)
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
    @rule(data=st.data(), key=st.sampled_from(KEYS), keep=st.sampled_from(Keep))
    def publish(self, data, key, keep):
        page = self.one_held(data)
        key = next((own for own, its in self.published.items() if its == page), key)
        self.pool.publish(page, key, keep)
        self.keep[key] = max(keep, self.keep[key]) if key in self.published else keep
        if self.published.get(key) not in self.held:
            self.published[key] = page

    @rule(key=st.sampled_from(KEYS), keep=st.sampled_from(Keep))
    def reuse(self, key, keep):
        if self.pool.has(key):
            self.held.update(self.pool.reuse([key], keep))
            self.keep[key] = max(keep, self.keep[key])

    @invariant()
    def agrees_with_the_record(self):
        pool = self.pool
        assert pool.used == len(self.held) <= pool.limit
        assert [pool.find(key) for key in KEYS] == [self.published.get(key) for key in KEYS]
        for page, owners in self.held.items():
            assert pool.is_writable(page) == (owners == 1 and page not in self.published.values())


TestPool = Pool.TestCase


def test_a_key_depends_on_the_salt_and_on_the_encoders_input():
    origins = [(b"", []), (b"a", []), (b"", [0]), (b"\0\0\0\0", []), (b"a", [0]), (b"", [0, 0])]

    keys = {page_key(root_key(salt, encoder_input), [1, 2]) for salt, encoder_input in origins}

    assert len(keys) == len(origins)
