"""How much cache and how large a step a model gets."""

import functools
from collections.abc import Mapping

from inferloom._engine.groups import EncoderOutput, FullAttention, Group, RecurrentState
from inferloom._engine.memory import Memory
from inferloom._engine.pages import PagePool
from inferloom._engine.scheduler import Limits, Scheduler
from inferloom._graph.planning import DECODER, ENCODER
from inferloom.backend import Plan, Program, Settings
from inferloom.errors import BackendError, InvalidInput

_DEFAULT_CACHE_BYTES = 2 << 30
_IDLE_PREFIX_BYTES = 128 << 20
_LOGITS_PER_STEP = 16 << 20
_BYTES_PER_32_VALUES = {"f32": 128, "f16": 64, "q8_0": 34}


def cache_bytes_per_token(plan: Plan, settings: Settings) -> int:
    keys = sum(slot.kv_heads * slot.head_size for slot in plan.slots)
    values = sum(slot.kv_heads * slot.value_size for slot in plan.slots)
    sizes = _BYTES_PER_32_VALUES
    return (keys * sizes[settings.key_type] + values * sizes[settings.value_type]) // 32


def check_cache_tokens(plan: Plan, context: int, cache_tokens: int) -> None:
    needed = len(_group_kinds(plan)) * context
    if cache_tokens < needed:
        raise InvalidInput(
            f"cache_tokens={cache_tokens:,} cannot hold one request, which may need "
            f"{needed:,} at a context of {context:,}. Raise it, or lower the context."
        )


def make_scheduler(
    plan: Plan,
    settings: Settings,
    program: Program,
    *,
    context: int,
    vocabulary_size: int,
    cache_tokens: int | None,
    parallel: int,
    step_tokens: int | None,
    stage_counts: Mapping[str, int],
) -> Scheduler:
    kinds = _group_kinds(plan)
    page_size = program.page_size
    page_bytes = max(1, cache_bytes_per_token(plan, settings) * page_size)
    one_sequence = len(kinds) * -(-context // page_size)
    if cache_tokens is None:
        limit = max(one_sequence, _DEFAULT_CACHE_BYTES // page_bytes)
        idle_allowance = min(_IDLE_PREFIX_BYTES // page_bytes, parallel * one_sequence)
    else:
        limit = idle_allowance = max(one_sequence, -(-cache_tokens // page_size))
    # One pool, because a backend keeps an encoder's output in the same pages as the KV cache.
    pool = PagePool(
        page_size=page_size,
        limit=limit,
        idle_allowance=idle_allowance,
        reserve=functools.partial(_reserve_pages, program),
    )
    limits = Limits(
        step_tokens=step_tokens or program.step_tokens,
        output_rows=max(1, _LOGITS_PER_STEP // vocabulary_size),
        parallel=parallel,
        stage_counts=stage_counts,
    )
    groups = {writer: kind(pool) for writer, kind in kinds.items()}
    if plan.states:
        reserve = program.pages_of_kind("state").reserve
        states = PagePool(
            page_size=page_size, limit=limit, idle_allowance=0, reserve=reserve, kind="state"
        )
        groups["state"] = RecurrentState(states)
    return Scheduler(Memory(groups), limits)


def _reserve_pages(program: Program, count: int) -> None:
    try:
        program.reserve_pages(count)
    except BackendError:
        raise
    except Exception as error:
        tokens = count * program.page_size
        raise BackendError(f"The KV cache cannot grow to {tokens:,} tokens: {error!r}") from error


def _group_kinds(plan: Plan) -> dict[str, type[Group]]:
    """The kinds of memory that a plan needs, by the routine that writes each."""
    kinds: dict[str, type[Group]] = {DECODER: FullAttention}
    if ENCODER in plan.routines:
        kinds[ENCODER] = EncoderOutput
    return kinds
