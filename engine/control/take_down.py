"""Removes everything that warmgate has put on a Ray cluster."""

import asyncio
import contextlib

from ..node.state_actor import TERM_SECONDS
from .leadership import TAKEN_DOWN
from .ray_api import CallFailed, Ray

_STOP_SECONDS = 150  # a gateway's usual time to finish, and some


async def take_down(ray: Ray, *, from_outside: bool) -> int:
    """Returns how many replicas there were. Gateways go first, and finish their requests."""
    state = await ray.named_actors("state")
    if from_outside and state:
        with contextlib.suppress(CallFailed):
            await ray.call(state["state"], "seize", TAKEN_DOWN, seconds=5)
            await asyncio.sleep(TERM_SECONDS / 3)  # a running controller notices, and ends
    for prefix in ("node:", "rank:"):
        actors = await ray.named_actors(prefix)
        stops = (ray.call(actor, "stop", seconds=_STOP_SECONDS) for actor in actors.values())
        await asyncio.gather(*stops, return_exceptions=True)  # the rest are killed below
    runs = await ray.reserved_runs()
    for run in runs:
        await ray.release(run)
    await ray.write_notes(b"")
    for actor in (await ray.named_actors()).values():
        await ray.kill(actor)
    return len(runs)
