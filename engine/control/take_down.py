"""Removes everything that warmgate has put on a Ray cluster."""

import asyncio
import contextlib

from ..node.state_actor import LEASE_SECONDS
from . import ray_calls
from .lease import TAKEN_DOWN
from .ray_calls import CallFailed, Handle

_STOP_SECONDS = 150  # a gateway's usual time to finish, and some


async def take_down(*, from_outside: bool) -> int:
    """Returns how many replicas there were. Gateways go first, and finish their requests."""
    state = await ray_calls.named_actors("state")
    if from_outside and state:
        with contextlib.suppress(CallFailed):
            await ray_calls.result(state["state"].seize.remote(TAKEN_DOWN), 5)
            await asyncio.sleep(LEASE_SECONDS / 3)  # a running controller notices, and ends
    for prefix in ("node:", "rank:"):
        await asyncio.gather(*map(_stop, (await ray_calls.named_actors(prefix)).values()))
    runs = await ray_calls.reserved_runs()
    for run in runs:
        await ray_calls.release(run)
    await ray_calls.ask_autoscaler([])
    await ray_calls.remove_notes()
    for actor in (await ray_calls.named_actors()).values():
        await ray_calls.kill(actor)
    return len(runs)


async def _stop(actor: Handle) -> None:
    with contextlib.suppress(CallFailed):
        await ray_calls.result(actor.stop.remote(), _STOP_SECONDS)
