"""Every call that the controller makes to Ray. Blocking ones run in threads."""

import asyncio
import concurrent.futures
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ..decisions.placing.cluster import Bundle
from .clock import Clock
from .ray_api import Actor, CallFailed, Ray, RayNode

T = TypeVar("T")

_NAMESPACE = "warmgate"
_GROUP_PREFIX = "warmgate:"
_NOTES_KEY = b"notes.v1"
_RESERVE_SECONDS = 10
_CONNECT_SECONDS = 20
# Ray lowers its workers' priority. Engines would inherit that, and only root could raise it again.
_NOT_NICE = {"env_vars": {"RAY_worker_niceness": "0"}}
_UNEXPECTED_DEATHS = (0, 2)  # of Ray's NodeDeathInfo.Reason: unspecified, unexpected termination


class RealRay(Ray):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._requests: dict[str, Any] = {}  # placement groups, by id

    async def connect(self, address: str) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        options = {"namespace": _NAMESPACE, "log_to_driver": False, "logging_level": logging.ERROR}
        try:
            await self._do(lambda: ray.init(address, **options), _CONNECT_SECONDS)
        except CallFailed as error:
            raise CallFailed(
                f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Run this on "
                "one of its nodes, beside `ray start`, with the same Python, Ray and "
                "RAY_AUTH_TOKEN."
            ) from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a stack trace
        self.address = ray.util.get_node_ip_address()
        self.node_id = ray.get_runtime_context().get_node_id()

    async def nodes(self) -> list[RayNode]:
        listed, free = await self._do(lambda: (ray.nodes(), available_resources_per_node()), 10)
        return [_node(node, free.get(node["NodeID"], node["Resources"])) for node in listed]

    async def run_python(self, node_id: str, source: str) -> str:
        # Nested, so that Ray sends it by value and the node needs nothing of ours.
        def run() -> str:
            import subprocess
            import sys

            done = subprocess.run([sys.executable, "-P", "-c", source], capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr.decode(errors="replace"))
            return done.stdout.decode().splitlines()[-1]

        task = ray.remote(run).options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node_id))
        return str(await _result(await self._do(task.remote)))

    async def reserve(self, run: str, bundles: Sequence[Bundle], node_ids: Sequence[str]) -> None:
        def make() -> None:
            group = ray.util.placement_group(
                # A bundle cannot be empty, and one byte of `memory` takes nothing from anyone.
                [bundle or {"memory": 1} for bundle in bundles],
                name=_GROUP_PREFIX + run,
                lifetime="detached",
                bundle_label_selector=[{"ray.io/node-id": id} for id in node_ids],
            )
            if not group.wait(_RESERVE_SECONDS):
                ray.util.remove_placement_group(group)
                raise TimeoutError("another job may have just taken the room")

        await self._do(make)

    async def release(self, run: str) -> None:
        def remove() -> None:
            with contextlib.suppress(ValueError):
                ray.util.remove_placement_group(ray.util.get_placement_group(_GROUP_PREFIX + run))

        await self._do(remove)

    async def reserved_runs(self) -> list[str]:
        table = await self._do(ray.util.placement_group_table)
        names = [group["name"] for group in table.values() if group["state"] != "REMOVED"]
        return [n.removeprefix(_GROUP_PREFIX) for n in names if n.startswith(_GROUP_PREFIX)]

    async def actor_on_node(self, kind: type, name: str | None, node_id: str) -> Actor:
        return await self._do(lambda: _make_actor(kind, name, _on(node_id), {}))

    async def actor_in_bundle(self, kind: type, name: str, run: str, index: int) -> Actor:
        def make() -> Actor:
            group = ray.util.get_placement_group(_GROUP_PREFIX + run)
            # The actor's share lies inside the bundle, so it is reserved once.
            inside = PlacementGroupSchedulingStrategy(group, index)
            return _make_actor(kind, name, inside, group.bundle_specs[index])

        return await self._do(make)

    async def named_actors(self, prefix: str = "") -> dict[str, Actor]:
        def find() -> dict[str, Actor]:
            found = {}
            for name in ray.util.list_named_actors():
                with contextlib.suppress(ValueError):
                    if name.startswith(prefix):
                        found[name] = ray.get_actor(name)
            return found

        return await self._do(find)

    async def invoke(self, actor: Actor, method: str, *arguments: str | int) -> Any:
        return await _result(getattr(actor, method).remote(*arguments))

    async def kill(self, actor: Actor) -> None:
        await self._do(lambda: ray.kill(actor))

    async def read_notes(self) -> bytes:
        get = internal_kv._internal_kv_get
        return await self._do(lambda: get(_NOTES_KEY, namespace=_NAMESPACE)) or b""

    async def write_notes(self, notes: bytes) -> None:
        put, remove = internal_kv._internal_kv_put, internal_kv._internal_kv_del
        if notes:
            await self._do(lambda: put(_NOTES_KEY, notes, namespace=_NAMESPACE))
        else:
            await self._do(lambda: remove(_NOTES_KEY, namespace=_NAMESPACE))

    async def request_room(self, bundles: Sequence[Bundle], not_on: Sequence[str]) -> str:
        elsewhere = {"ray.io/node-id": f"!in({','.join(not_on)})"} if not_on else {}
        selectors = [elsewhere] * len(bundles)
        group = await self._do(
            lambda: ray.util.placement_group(list(bundles), bundle_label_selector=selectors)
        )
        self._requests[id := str(group.id.hex())] = group
        return id

    async def granted_on(self, request: str) -> list[str]:
        table = await self._do(lambda: ray.util.placement_group_table(self._requests[request]))
        nodes = table["bundles_to_node_id"] if table.get("state") == "CREATED" else {}
        return [nodes[index] for index in sorted(nodes)]

    async def refused(self, requests: Sequence[str]) -> set[str]:
        reply = await self._do(
            lambda: internal_kv.internal_kv_get_gcs_client().get_cluster_status()
        )
        state = GetClusterStatusReply.FromString(reply).autoscaling_state
        if not state.ByteSize():  # none runs, or one that tells nothing
            return set(requests)
        ids = {one.details.partition(":")[0] for one in state.infeasible_gang_resource_requests}
        return ids.intersection(requests)

    async def cancel_request(self, request: str) -> None:
        await self._do(lambda: ray.util.remove_placement_group(self._requests[request]))
        del self._requests[request]

    async def _do(self, function: Callable[[], T], seconds: float = 30) -> T:
        """Not in an executor: a call into a lost Ray never returns, and would block our exit."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(CallFailed(_cause(error)))

        threading.Thread(target=run, daemon=True).start()
        return await self.answer(asyncio.wrap_future(future), seconds)


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except ray.exceptions.RayError as error:
        raise CallFailed(_cause(error)) from None


def _cause(error: BaseException) -> str:
    lines = [line.strip() for line in str(getattr(error, "cause", None) or error).splitlines()]
    return next((line for line in reversed(lines) if line), type(error).__name__)[:400]


def _on(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def _make_actor(kind: type, name: str | None, where: object, share: Bundle) -> Actor:
    lasting = {"name": name, "lifetime": "detached", "get_if_exists": True} if name else {}
    takes = {"num_cpus": share.get("CPU", 0), "num_gpus": share.get("GPU", 0)}
    options = {"scheduling_strategy": where, "max_concurrency": 8, "runtime_env": _NOT_NICE}
    return ray.remote(kind).options(**options, **takes, **lasting).remote()


def _node(node: dict[str, Any], free: Bundle) -> RayNode:
    total = node["Resources"]
    kinds = [key.partition(":")[2] for key in total if key.startswith("accelerator_type:")]
    return RayNode(
        id=node["NodeID"],
        name=node["NodeName"] or node["NodeManagerAddress"],
        address=node["NodeManagerAddress"],
        port=node["NodeManagerPort"],
        alive=node["Alive"],
        death=node.get("DeathReasonMessage") or "",
        was_shut_down=node.get("DeathReason", 0) not in _UNEXPECTED_DEATHS,
        cpus=total.get("CPU", 0),
        gpus=int(total.get("GPU", 0)),
        accelerator=node["Labels"].get("ray.io/accelerator-type") or next(iter(kinds), None),
        free_cpus=free.get("CPU", 0),
        free_gpus=free.get("GPU", 0),
        group=node["Labels"].get("ray.io/node-group", ""),
    )
