"""Only the controller that holds the leadership acts on a cluster."""

import asyncio
import contextlib
import os
import secrets
import socket

from ..node.state_actor import TERM_SECONDS, StateActor
from .ray_api import Actor, CallFailed, Ray
from .states import CannotWork

TAKEN_DOWN = "`warmgate down`"


class Leadership:
    def __init__(self, ray: Ray, is_needed: bool) -> None:
        """A private Ray has no other controller, and none after us."""
        self._ray, self._clock, self._is_needed = ray, ray.clock, is_needed
        self._actor: Actor = None
        self._name = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(2)})"
        self._good_until = 0.0

    @property
    def is_held(self) -> bool:
        return self._clock.real() < self._good_until or not self._is_needed

    async def until_held(self) -> None:
        """If another has taken it, `keep` ends us meanwhile."""
        await self._clock.until(lambda: self.is_held)

    async def take(self) -> None:
        """Waits out the leadership of a controller that has just died."""
        deadline = None
        while self._is_needed and (holder := await self._ask(60)) != self._name:
            deadline = deadline or self._clock.real() + TERM_SECONDS + 1
            if self._clock.real() > deadline:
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
                if (holder := await self._ask(TERM_SECONDS)) != self._name:
                    self._good_until = 0.0
                    return holder

    async def give_up(self) -> None:
        self._good_until = 0.0
        with contextlib.suppress(CallFailed):
            if self._actor:
                await self._ray.call(self._actor, "give_up", self._name, seconds=2)

    async def _ask(self, seconds: float) -> str:
        ray, asked = self._ray, self._clock.real()
        try:
            # On our own node, since another may be cut off.
            self._actor = self._actor or await ray.actor_on_node(StateActor, "state", ray.node_id)
            holder = str(await ray.call(self._actor, "lease", self._name, seconds=seconds))
        except CallFailed:
            self._actor, self._good_until = None, 0.0  # a new actor would give it to anyone
            raise
        if holder == self._name:
            self._good_until = asked + TERM_SECONDS - 1
        return holder
