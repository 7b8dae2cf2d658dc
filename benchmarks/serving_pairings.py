"""For the soak: how long small requests and /health wait beside each kind of heavy request."""

import asyncio
import contextlib
import itertools
import statistics
import time

from heavy_requests import send, small_requests
from serving_client import get

ALLOWED_WAIT_SECONDS = 0.5
ALLOWED_SHARE = 0.1
HEALTH_SECONDS = 0.5
_PAUSE_SECONDS = 0.05


@contextlib.asynccontextmanager
async def watching_health(port):
    """Yield a list that gets the time of each answer of /health."""
    times, is_over = [], False

    def watch():
        while not (times and is_over):
            started = time.perf_counter()
            assert get(port, "/health")
            times.append(time.perf_counter() - started)
            time.sleep(_PAUSE_SECONDS)

    watcher = asyncio.get_running_loop().run_in_executor(None, watch)
    try:
        yield times
    finally:
        is_over = True
        await watcher


def health_check(where, times):
    return {f"{where}: /health took {max(times):.2f} s at most": max(times) <= HEALTH_SECONDS}


async def pairings(port, heavy, seconds):
    """Yield the checks of each heavy request, which is repeated for about `seconds`."""
    small = {}
    for name, call in small_requests().items():
        outcomes = [await send(port, [call]) for _ in range(5)]
        typical = statistics.median(outcome.seconds for outcome in outcomes)
        small[name] = call, outcomes[0]._replace(seconds=typical)
    for name, calls in heavy.items():
        yield await _pairing(port, name, calls, small, time.monotonic() + seconds)


async def _pairing(port, name, calls, small, end):
    alone = await send(port, calls)
    waits, equal = dict.fromkeys(small, 0.0), []
    turns = itertools.cycle(small.items())
    async with watching_health(port) as health:
        while len(equal) <= len(small) or time.monotonic() + alone.seconds < end:
            neighbour = asyncio.ensure_future(send(port, calls))
            while not neighbour.done():
                await asyncio.sleep(_PAUSE_SECONDS)
                kind, (call, by_itself) = next(turns)
                beside = await send(port, [call])
                waits[kind] = max(waits[kind], beside.seconds - by_itself.seconds)
                equal.append(beside.answers == by_itself.answers)
            equal.append(neighbour.result().answers == alone.answers)
    allowed = max(ALLOWED_WAIT_SECONDS, ALLOWED_SHARE * alone.seconds)
    where = f"{name} ({alone.seconds:.1f} s alone)"
    checks = {
        f"{where}: {kind} waited {wait:.2f} s at most, of {allowed:.2f} s": wait <= allowed
        for kind, wait in waits.items()
    }
    checks[f"{where}: {sum(equal)} of {len(equal)} answers equal those given alone"] = all(equal)
    return checks | health_check(where, health)
