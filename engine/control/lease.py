"""Only the controller that holds the lease acts on a cluster."""

import asyncio
import contextlib
import os
import secrets
import socket
import time

from ..node.state_actor import LEASE_SECONDS
from . import ray_calls
from .errors import CannotWork
from .ray_calls import CallFailed, Handle

TAKEN_DOWN = "`warmgate down`"


class Lease:
    def __init__(self, is_needed: bool) -> None:
        """A private Ray has no other controller, and none after us."""
        self._is_needed = is_needed
        self.actor: Handle = None
        self._name = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(2)})"
        self._good_until = 0.0

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._good_until or not self._is_needed

    async def until_held(self) -> None:
        """If another has taken it, `keep` ends us meanwhile."""
        while not self.is_held:
            await asyncio.sleep(0.1)

    async def take(self) -> None:
        """Waits out the lease of a controller that has just died."""
        deadline = None
        while self._is_needed and (holder := await self._ask(60)) != self._name:
            deadline = deadline or time.monotonic() + LEASE_SECONDS + 1
            if time.monotonic() > deadline:
                raise CannotWork(
                    f"Another controller runs this cluster: {holder}. Stop it first: "
                    "the replicas and gateways serve on meanwhile."
                )
            await asyncio.sleep(0.25)

    async def keep(self) -> str:
        """Returns who has taken it from us."""
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(CallFailed):
                if (holder := await self._ask(LEASE_SECONDS)) != self._name:
                    self._good_until = 0.0
                    return holder

    async def give_up(self) -> None:
        self._good_until = 0.0
        with contextlib.suppress(CallFailed):
            if self.actor:
                await ray_calls.result(self.actor.give_up.remote(self._name), 2)

    async def _ask(self, seconds: float) -> str:
        asked = time.monotonic()
        try:
            self.actor = self.actor or await ray_calls.state_actor()
            holder = str(await ray_calls.result(self.actor.lease.remote(self._name), seconds))
        except CallFailed:
            self.actor, self._good_until = None, 0.0  # a new actor would give it to anyone
            raise
        if holder == self._name:
            self._good_until = asked + LEASE_SECONDS - 1
        return holder
