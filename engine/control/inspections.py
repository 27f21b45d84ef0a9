"""What is known of each model's files, as seen from a node that could run it."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from ..config.spec import ModelSpec
from ..decisions.model_facts import Inspection, parallelism_problem
from . import ray_calls
from .nodes import LiveNode, Nodes
from .ray_calls import CallFailed, to_json

_RETRY_SECONDS = 15.0
_NODES_ASKED = 3


class Inspections:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._found: dict[str, tuple[Inspection, float]] = {}
        self._task: asyncio.Task[None] | None = None

    def get(self, spec: ModelSpec) -> Inspection | None:
        if spec.engine == "sim":
            return Inspection()
        return self._found.get(_key(spec), (None,))[0]

    def problem(self, spec: ModelSpec) -> str:
        found = self.get(spec) or Inspection()
        why = found.problem or parallelism_problem(spec, found.facts)
        return f"{spec.name} cannot be loaded: {why}" if why else ""

    def refresh(self, specs: Sequence[ModelSpec]) -> None:
        """Looks at new models, and again at those that had a problem, in the background."""
        now = time.monotonic()
        due = {
            spec.name: spec  # one version at a time, since answers come by name
            for spec in specs
            if spec.engine == "vllm" and self._found.get(_key(spec), (None, 0.0))[1] <= now
        }
        if due and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self.inspect(list(due.values())))

    async def inspect(self, specs: list[ModelSpec]) -> None:
        usable = [node for node in self._nodes.by_name.values() if node.actor and not node.problem]
        # A head without GPUs often lacks the models' volume.
        for node in sorted(usable, key=lambda n: (-n.ray.gpus, -n.ray.cpus))[:_NODES_ASKED]:
            found = await self._ask(node, specs)
            for spec in [spec for spec in specs if spec.name in found]:
                inspection = found[spec.name]
                again = time.monotonic() + _RETRY_SECONDS if inspection.problem else float("inf")
                self._found[_key(spec)] = inspection, again
                if not inspection.problem or inspection.is_certain:
                    specs.remove(spec)
            if not specs:
                return

    async def _ask(self, node: LiveNode, specs: list[ModelSpec]) -> dict[str, Inspection]:
        if node.actor is None:
            return {}
        try:
            answer = await ray_calls.result(node.actor.inspect.remote(to_json(specs)), 120)
        except CallFailed:
            return {}
        return msgspec.json.decode(answer, type=dict[str, Inspection])


def _key(spec: ModelSpec) -> str:
    return to_json([spec.source, spec.flags, spec.env])
