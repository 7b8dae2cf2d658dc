"""How much cache and how large a step a model gets."""

import sys
from collections.abc import Mapping

import attrs

from inferloom import ops
from inferloom._engine.budget import Budget
from inferloom._engine.groups import EncoderOutput, FullAttention, Group
from inferloom._engine.memory import Memory
from inferloom._engine.pages import Keep, PagePool, Supply
from inferloom._engine.scheduler import Limits
from inferloom._engine.snapshots import Spacing
from inferloom._engine.state import STATE, RecurrentState
from inferloom._engine.window import WINDOW, SlidingWindow
from inferloom._graph.planning import DECODER, ENCODER, PREFILL
from inferloom.backend import PageKind, Plan, Program, Settings
from inferloom.errors import BackendError, InvalidInput

_BRIEF_IDLE_BYTES = 128 << 20
_BOOKKEEPING_BYTES = 512  # of a page, which in a model without full attention holds nothing else
_LOGITS_PER_STEP = 16 << 20
_BYTES_PER_32_VALUES = {"f32": 128, "f16": 64, "q8_0": 34, "q4_0": 18}
_WINDOWS_IN_FULL_PAGES = 16
_MOST_STEPS_BETWEEN_STATES = 16


@attrs.frozen(kw_only=True)
class CacheSizes:
    """In bytes, except that `window` is in tokens."""

    full_per_token: int
    window_per_token: int
    window: int
    state: int

    @classmethod
    def of(cls, plan: Plan, settings: Settings, context: int) -> "CacheSizes":
        def per_token(kind: PageKind) -> int:
            slots, sizes = [slot for slot in plan.slots if slot.kind == kind], _BYTES_PER_32_VALUES
            keys = sum(slot.kv_heads * slot.head_size for slot in slots)
            values = sum(slot.kv_heads * slot.value_size for slot in slots)
            return (keys * sizes[settings.key_type] + values * sizes[settings.value_type]) // 32

        windows = [
            node.op.attention.window or 0
            for routine in plan.routines.values()
            for node in routine.nodes
            if isinstance(node.op, ops.CachedAttention) and plan.slots[node.op.slot].kind == WINDOW
        ]
        return cls(
            full_per_token=per_token("full"),
            window_per_token=per_token("window"),
            window=min(max(windows, default=0), context),
            state=4 * sum(plan.states),
        )

    @property
    def per_sequence(self) -> int:
        """What does not grow once a sequence is longer than its window."""
        return self.window * self.window_per_token + self.state

    def page_bytes(self, page_size: int) -> dict[PageKind, int]:
        """For each kind of page that the model has."""
        sizes: dict[PageKind, int] = {
            "full": max(_BOOKKEEPING_BYTES, self.full_per_token * page_size),
            "window": self.window_per_token * page_size,
            "state": self.state,
        }
        return {kind: size for kind, size in sizes.items() if size}


def check_cache_tokens(plan: Plan, context: int, cache_tokens: int) -> None:
    needed = _stacks(plan) * context
    if cache_tokens < needed:
        raise InvalidInput(
            f"cache_tokens={cache_tokens:,} cannot hold one request, which may need "
            f"{needed:,} at a context of {context:,}. Raise it, or lower the context."
        )


def make_limits(
    plan: Plan,
    *,
    vocabulary_size: int,
    parallel: int,
    step_tokens: int,
    stage_counts: Mapping[str, int],
    has_whole_rows: bool,
) -> Limits:
    return Limits(
        step_tokens=step_tokens,
        output_rows=max(1, _LOGITS_PER_STEP // vocabulary_size),
        parallel=parallel,
        stage_counts=stage_counts,
        has_prefill_routine=PREFILL in plan.routines,
        has_whole_rows=has_whole_rows,
    )


def make_memory(
    plan: Plan,
    program: Program,
    sizes: CacheSizes,
    limits: Limits,
    *,
    context: int,
    cache_tokens: int | None,
    mapped_bytes: int,
) -> Memory:
    page_size = program.page_size
    one_sequence = _stacks(plan) * -(-context // page_size)
    budget = Budget(program.free_memory, set_aside=mapped_bytes)
    pools: dict[PageKind, PagePool] = {}
    bytes_by_kind = sizes.page_bytes(page_size)
    for kind, page_bytes in bytes_by_kind.items():
        is_fixed = cache_tokens is not None and kind != STATE
        brief = max(2, min(_BRIEF_IDLE_BYTES // page_bytes, limits.parallel * one_sequence))
        if kind == STATE:
            limit = sys.maxsize
        elif cache_tokens is None:
            limit = max(one_sequence, program.cache_bytes // page_bytes)
        else:
            limit = brief = max(one_sequence, -(-cache_tokens // page_size))
        supply = _ProgramSupply(
            program=program,
            kind=kind,
            page_bytes=bytes_by_kind,
            pools=pools,
            budget=budget,
            brief_pages=brief,
            most_pages=limit if is_fixed else sys.maxsize,
        )
        pools[kind] = PagePool(page_size=page_size, limit=limit, supply=supply, kind=kind)

    groups: dict[str, Group] = {DECODER: FullAttention(pools["full"])}
    if ENCODER in plan.routines:  # a backend keeps its output in the same pages as the KV cache
        groups[ENCODER] = EncoderOutput(pools["full"])
    if "window" in pools:
        step_tokens = limits.step_tokens
        groups[WINDOW] = SlidingWindow(
            pools["window"], window=sizes.window, step_tokens=step_tokens
        )
    if "state" in pools:
        groups[STATE] = RecurrentState(pools["state"])
    return Memory(groups, _spacing(sizes, page_size, limits.step_tokens))


@attrs.frozen(kw_only=True)
class _ProgramSupply(Supply):
    """Pages of one kind from a program, within a budget that all kinds share."""

    program: Program
    kind: PageKind
    page_bytes: Mapping[PageKind, int]
    pools: Mapping[PageKind, PagePool]
    budget: Budget
    brief_pages: int
    most_pages: int

    def reserve(self, count: int) -> None:
        try:
            self.program.pages_of_kind(self.kind).reserve(count)
        except BackendError:
            raise
        except Exception as error:
            tokens = count * self.program.page_size
            size = f"{count:,} states" if self.kind == STATE else f"{tokens:,} tokens"
            raise BackendError(f"The KV cache cannot grow to {size}: {error!r}") from error
        added = count - self.pools[self.kind].reserved
        self.budget.note_growth(added * self.page_bytes[self.kind])

    def has_room(self, count: int) -> bool:
        return self.budget.has_room(count * self.page_bytes[self.kind])

    def idle_allowance(self, keep: Keep) -> int:
        if keep is not Keep.LONG:
            return self.brief_pages if keep is Keep.BRIEF else 0
        idle_now = sum(pool.idle_count * self.page_bytes[kind] for kind, pool in self.pools.items())
        # Equal parts, because memory that one pool has taken never goes to another.
        part = self.budget.idle_bytes(idle_now) // len(self.pools)
        return max(self.brief_pages, part // self.page_bytes[self.kind])


def _spacing(sizes: CacheSizes, page_size: int, step_tokens: int) -> Spacing | None:
    """The states of a long prompt take no more than its full pages, and its windows a sixteenth."""
    if not sizes.per_sequence:
        return None
    step = -(-step_tokens // page_size) * page_size
    step_bytes = max(1, sizes.full_per_token) * step
    for_state = min(-(-sizes.state // step_bytes), _MOST_STEPS_BETWEEN_STATES)
    for_window = -(-_WINDOWS_IN_FULL_PAGES * sizes.window * sizes.window_per_token // step_bytes)
    return Spacing(page_size=page_size, least=step, most=max(for_state, for_window) * step)


def _stacks(plan: Plan) -> int:
    """An encoder and a decoder can each fill a whole context."""
    return 2 if ENCODER in plan.routines else 1
