"""Every call that the controller makes to Ray. Blocking ones run in threads."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import ray
from msgspec import Struct
from ray._private.state import available_resources_per_node
from ray.autoscaler.sdk import request_resources
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ..decisions.placement import Part
from ..node.node_actor import NodeActor
from ..node.private_ray import RayError
from ..node.rank_actor import RankActor
from ..node.state_actor import StateActor

T = TypeVar("T")
Handle = Any

NAMESPACE = "warmgate"
_GROUP_PREFIX = "warmgate:"
_NOTES_KEY = b"notes.v1"
_RESERVE_SECONDS = 10
_CONNECT_SECONDS = 20
_UNEXPECTED_DEATHS = (0, 2)  # of Ray's NodeDeathInfo.Reason: unspecified, unexpected termination


class CallFailed(Exception):
    pass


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


async def in_thread(function: Callable[[], T], seconds: float = 30) -> T:
    """Not the loop's executor: a call into a lost Ray never returns, and would block our exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = future.set_result, function()
        except Exception as error:
            outcome = future.set_exception, CallFailed(_cause(error))
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(settle, *outcome)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(future, seconds)
    except TimeoutError:
        raise CallFailed(f"Ray did not answer within {seconds:g} s") from None


async def result(reference: Any, seconds: float | None = 30) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await reference
    except TimeoutError:
        raise CallFailed(f"no answer within {seconds:g} s") from None
    except ray.exceptions.RayError as error:
        raise CallFailed(_cause(error)) from None


def _cause(error: BaseException) -> str:
    lines = [line.strip() for line in str(getattr(error, "cause", None) or error).splitlines()]
    return next((line for line in reversed(lines) if line), type(error).__name__)[:400]


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


async def connect(address: str) -> None:
    def init() -> None:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        await in_thread(init, _CONNECT_SECONDS)
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a stack trace
    except CallFailed as error:
        raise RayError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Run this on one "
            "of its nodes, beside `ray start`, with the same Python, Ray and RAY_AUTH_TOKEN."
        ) from None


def own_address() -> str:
    return str(ray.util.get_node_ip_address())


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


async def read_notes() -> bytes:
    notes = await in_thread(lambda: internal_kv._internal_kv_get(_NOTES_KEY, namespace=NAMESPACE))
    return bytes(notes or b"{}")


async def write_notes(notes: bytes) -> None:
    await in_thread(lambda: internal_kv._internal_kv_put(_NOTES_KEY, notes, namespace=NAMESPACE))


async def remove_notes() -> None:
    await in_thread(lambda: internal_kv._internal_kv_del(_NOTES_KEY, namespace=NAMESPACE))


async def list_nodes() -> list[RayNode]:
    listed, free = await in_thread(lambda: (ray.nodes(), available_resources_per_node()), 10)
    nodes = []
    for node in listed:
        total = node["Resources"]
        left = free.get(node["NodeID"], total)
        kinds = [key.partition(":")[2] for key in total if key.startswith("accelerator_type:")]
        nodes.append(
            RayNode(
                id=node["NodeID"],
                name=node["NodeName"] or node["NodeManagerAddress"],
                address=node["NodeManagerAddress"],
                port=node["NodeManagerPort"],
                alive=node["Alive"],
                death=node.get("DeathReasonMessage") or "",
                was_shut_down=node.get("DeathReason", 0) not in _UNEXPECTED_DEATHS,
                cpus=total.get("CPU", 0),
                gpus=int(total.get("GPU", 0)),
                accelerator=node["Labels"].get("ray.io/accelerator-type")
                or next(iter(kinds), None),
                free_cpus=left.get("CPU", 0),
                free_gpus=left.get("GPU", 0),
            )
        )
    return nodes


def _on(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


async def run_python(node_id: str, source: str, *arguments: str, seconds: float = 60) -> str:
    """Runs a program's text on a node, and returns the last line that it printed."""

    # Nested, so that Ray sends it by value and the node needs nothing of ours.
    def run(source: str, arguments: list[str]) -> str:
        import subprocess
        import sys

        done = subprocess.run([sys.executable, "-P", "-c", source, *arguments], capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace"))
        return done.stdout.decode().splitlines()[-1]

    task: Any = ray.remote(run)
    options = task.options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node_id))
    reference = await in_thread(lambda: options.remote(source, list(arguments)))
    return str(await result(reference, seconds))


async def make_actor(kind: type, name: str | None, **options: Any) -> Handle:
    """One with a name outlives us, and is found again instead of made again."""
    if name:
        options |= {"name": name, "lifetime": "detached", "get_if_exists": True}
    remote: Any = ray.remote(kind)
    return await in_thread(
        remote.options(**{"num_cpus": 0, "max_concurrency": 8, **options}).remote
    )


async def node_actor(node_id: str, *, lasting: bool, kind: type = NodeActor) -> Handle:
    name = f"node:{node_id}" if lasting else None
    return await make_actor(kind, name, scheduling_strategy=_on(node_id))


async def state_actor() -> Handle:
    here = _on(own_node())  # Ray ignores a soft wish, and another node may be cut off
    return await make_actor(StateActor, "state", scheduling_strategy=here, max_concurrency=1)


async def rank_actor(run: str, rank: int, part: Part, group: PlacementGroup) -> Handle:
    # The actor's share lies inside the bundle, so it is reserved once.
    return await make_actor(
        RankActor,
        f"rank:{run}:{rank}",
        num_cpus=part.cpus,
        num_gpus=part.gpus,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
    )


def bundle(cpus: float, gpus: float) -> dict[str, float]:
    return {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


async def reserve(run: str, parts: Sequence[Part], nodes: Sequence[RayNode]) -> PlacementGroup:
    def make() -> PlacementGroup:
        group = ray.util.placement_group(
            # A bundle cannot be empty, and one byte of `memory` takes nothing from anyone.
            [bundle(part.cpus, part.gpus) or {"memory": 1} for part in parts],
            name=_GROUP_PREFIX + run,
            lifetime="detached",
            bundle_label_selector=[{"ray.io/node-id": node.id} for node in nodes],
        )
        if not group.wait(_RESERVE_SECONDS):
            ray.util.remove_placement_group(group)
            raise TimeoutError("another job may have just taken the room")
        return group

    return await in_thread(make)


async def release(run: str) -> None:
    """Ends the run's actors too."""

    def remove() -> None:
        with contextlib.suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(_GROUP_PREFIX + run))

    await in_thread(remove)


async def reserved_runs() -> list[str]:
    table = await in_thread(ray.util.placement_group_table)
    names = [group["name"] for group in table.values() if group["state"] != "REMOVED"]
    return [name.removeprefix(_GROUP_PREFIX) for name in names if name.startswith(_GROUP_PREFIX)]


async def named_actors(prefix: str = "") -> dict[str, Handle]:
    def find() -> dict[str, Handle]:
        found = {}
        for name in ray.util.list_named_actors():
            with contextlib.suppress(ValueError):
                if name.startswith(prefix):
                    found[name] = ray.get_actor(name)
        return found

    return await in_thread(find)


async def kill(actor: Handle) -> None:
    await in_thread(lambda: ray.kill(actor))


async def ask_autoscaler(wanted: Sequence[tuple[dict[str, float], str | None]]) -> None:
    """Bundles, each with its kind of GPU. It is the total: the autoscaler subtracts what exists."""
    bundles = [one | ({f"accelerator_type:{kind}": 0.001} if kind else {}) for one, kind in wanted]
    await in_thread(lambda: request_resources(bundles=bundles))
