"""All that the controller asks of Ray. `real_ray.py` does it, and the tests have a fake."""

from collections.abc import Awaitable, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct, json

from ..config.errors import EngineError
from ..decisions.placing.cluster import Bundle
from .clock import Clock

T = TypeVar("T")
Actor = Any  # a handle, which means something only to the `Ray` that gave it


class CallFailed(EngineError):
    """Ray or an actor has refused a call, or has not answered it."""


class RayNode(Struct, frozen=True):
    id: str
    name: str
    address: str
    port: int
    alive: bool
    death: str
    was_shut_down: bool
    cpus: float
    gpus: int
    accelerator: str | None
    free_cpus: float
    free_gpus: float
    group: str = ""  # of nodes that an autoscaler starts alike


class Ray(Protocol):
    """Any call may raise CallFailed. Named actors, reservations and notes outlive the caller."""

    clock: Clock
    address: str  # of the caller's node
    node_id: str

    async def nodes(self) -> list[RayNode]: ...

    async def run_python(self, node_id: str, source: str) -> str:
        """Runs a program's text on a node, and returns the last line that it printed."""

    async def reserve(self, run: str, bundles: Sequence[Bundle], node_ids: Sequence[str]) -> None:
        """Each bundle on its node, or none of them."""

    async def release(self, run: str) -> None:
        """Ends the actors in its bundles too."""

    async def reserved_runs(self) -> list[str]: ...

    async def actor_on_node(self, kind: type, name: str | None, node_id: str) -> Actor:
        """One that has this name already is found, and not made again."""

    async def actor_in_bundle(self, kind: type, name: str, run: str, index: int) -> Actor: ...

    async def named_actors(self, prefix: str = "") -> dict[str, Actor]: ...

    async def invoke(self, actor: Actor, method: str, *arguments: str | int) -> Any: ...

    async def kill(self, actor: Actor) -> None: ...

    async def read_notes(self) -> bytes: ...

    async def write_notes(self, notes: bytes) -> None:
        """Empty ones are removed."""

    async def request_room(self, bundles: Sequence[Bundle], not_on: Sequence[str]) -> str:
        """Ray's autoscaler adds nodes for all of the bundles, or for none. Returns the request's
        id. It ends with the caller, and holds the room from when Ray grants it."""

    async def granted_on(self, request: str) -> list[str]:
        """The ids of its bundles' nodes. None while it waits."""

    async def refused(self, requests: Sequence[str]) -> set[str]:
        """Those for which the autoscaler, when it last looked, could add no nodes."""

    async def cancel_request(self, request: str) -> None: ...

    async def answer(self, question: Awaitable[T], seconds: float) -> T:
        try:
            return await self.clock.within(seconds, question)
        except TimeoutError:
            raise CallFailed(f"no answer within {seconds:g} s") from None

    async def call(self, actor: Actor, method: str, *arguments: object, seconds: float = 30) -> Any:
        """Only plain values cross, so that any release can read them: the rest go as JSON."""
        plain = (a if isinstance(a, str | int) else json.encode(a).decode() for a in arguments)
        return await self.answer(self.invoke(actor, method, *plain), seconds)

    async def ask(
        self, actor: Actor, method: str, *arguments: object, into: type[T], seconds: float = 30
    ) -> T:
        """For a method that answers in JSON."""
        return json.decode(await self.call(actor, method, *arguments, seconds=seconds), type=into)
