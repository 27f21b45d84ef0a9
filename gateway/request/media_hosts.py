"""Refuses media from an inner address, as far as a gateway can tell before the engine fetches."""

import asyncio
from collections.abc import Sequence

from ...routing.protocol.hosts import is_address, is_inner, is_listed
from ..cluster.discovery import resolve_name
from ..errors import Refusal

_LOOK_UP_SECONDS = 5.0


async def check_hosts(hosts: Sequence[str], listed: Sequence[str], is_guarded: bool) -> None:
    """`is_guarded`: the engine checks each connection, so it can judge what we cannot look up."""
    others = [host for host in hosts if not is_listed(host, listed)]
    for host, addresses in zip(others, await asyncio.gather(*map(_look_up, others)), strict=True):
        # The words are the same for both, so that they tell nobody which inner names exist.
        if any(map(is_inner, addresses)) or not (addresses or is_guarded):
            message = (
                f"Media is not fetched from {host}, since it has no public address. Send it as a "
                "data: URL, or have the host listed in gateway.media_hosts."
            )
            raise Refusal(400, "media_host_not_allowed", message)


async def _look_up(host: str) -> list[str]:
    if is_address(host):
        return [host]
    try:
        async with asyncio.timeout(_LOOK_UP_SECONDS):
            return [str(entry[4][0]) for entry in await resolve_name(host)]
    except (OSError, UnicodeError):
        return []
