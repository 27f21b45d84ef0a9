"""Each model's files, as seen from a node that could run it, and their download to nodes."""

import asyncio
import contextlib
import math
from collections.abc import Sequence

import msgspec

from ..config.engine_args import parse_number
from ..config.spec import ModelSpec
from ..decisions.models.data_parallel import as_run
from ..decisions.models.facts import Inspection, ModelFacts, parallelism_problem
from ..decisions.placing.cluster import Part
from ..decisions.vllm.first_start import SPARSE_NEEDS_NVCC
from ..sim.batching import Hardware
from .nodes import LiveNode, Nodes
from .ray_api import CallFailed
from .states import NO_REASON, Cause, Reason

_RETRY_SECONDS = 15.0
_NODES_ASKED = 3
_FORGET_SECONDS = 1800.0  # a problem that no node is there to confirm
_DOWNLOADING_SECONDS = 5.0


class DownloadFailed(Exception):
    """With the node, and what went wrong there."""


class ModelFiles:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._found: dict[bytes, Inspection] = {}
        self._due_at: dict[bytes, float] = {}
        self._found_at: dict[bytes, float] = {}
        self._task: asyncio.Task[None] | None = None
        self._specs: Sequence[ModelSpec] = ()
        self._known_nodes: set[str] = set()
        self._downloading_at: dict[str, float] = {}  # by node's id, when it was last asked

    def get(self, spec: ModelSpec) -> Inspection | None:
        return Inspection() if not spec.loads_weights else self._found.get(_key(spec))

    def was_tried(self, spec: ModelSpec) -> bool:
        return self.get(spec) is not None or _key(spec) in self._due_at

    def needs(self, node: LiveNode) -> bool:
        """Whether there is something to look up or to download there."""
        since = self._nodes.clock.now() - self._downloading_at.get(node.info.id, -math.inf)
        unknown = (spec for spec in self._specs if self.get(spec) is None)
        return since < _DOWNLOADING_SECONDS or any(_could_hold(node, spec) for spec in unknown)

    def facts(self, spec: ModelSpec) -> ModelFacts:
        return (self.get(spec) or Inspection()).facts

    def max_length(self, spec: ModelSpec) -> int | None:
        """The context that its engine is expected to take, in tokens."""
        own = Hardware().max_length if not spec.loads_weights else self.facts(spec).max_length
        return parse_number(spec.options.get("max_model_len")) or own or None

    def as_run(self, specs: Sequence[ModelSpec], running: Sequence[ModelSpec]) -> list[ModelSpec]:
        """Until a model's config has been read, a group that runs shows that it has experts."""
        grouped = {spec.source for spec in running if spec.data_parallel > 1}

        def facts(spec: ModelSpec) -> ModelFacts:
            if (known := self.facts(spec)) != ModelFacts():
                return known
            return ModelFacts(has_experts=spec.source in grouped)

        return [as_run(spec, facts(spec)) if spec.data_parallel > 1 else spec for spec in specs]

    def problem(self, spec: ModelSpec) -> Reason:
        found = self.get(spec) or Inspection()
        why = found.problem or parallelism_problem(spec, found.facts)
        return Cause.CANNOT_LOAD.of(spec.name, why) if why else NO_REASON

    def warnings(self, specs: Sequence[ModelSpec]) -> list[str]:
        """Of what a model needs and a node lacks."""
        sparse = {spec.name for spec in specs if self.facts(spec).has_sparse_attention}
        return [
            f"A start on {node.name} may fail. {name} {SPARSE_NEEDS_NVCC}"
            for node in self._nodes.alive
            for name, vllm in (node.report.vllm.items() if node.report else ())
            if name in sparse and vllm.lacks_nvcc
        ]

    def refresh(self, specs: Sequence[ModelSpec]) -> None:
        """Looks at new models, and again at those that had a problem, in the background."""
        self._specs = specs
        if self._task and not self._task.done():
            return
        nodes, before = {node.info.id for node in self._usable()}, self._known_nodes
        self._known_nodes = nodes
        # A new node may have what the others lacked.
        horizon = self._nodes.clock.now() + (_RETRY_SECONDS if nodes - before else 0)
        due = {
            spec.name: spec  # one version at a time, since answers come by name
            for spec in specs
            if spec.loads_weights and self._due_at.get(_key(spec), 0) <= horizon
        }
        if due:
            self._task = asyncio.create_task(self.inspect(list(due.values())))

    async def inspect(self, specs: list[ModelSpec]) -> None:
        # A head without GPUs often lacks the models' volume.
        for node in sorted(self._usable(), key=lambda n: (-n.info.gpus, -n.info.cpus))[
            :_NODES_ASKED
        ]:
            found = {}
            with contextlib.suppress(CallFailed):
                if specs and node.actor:
                    found = await self._nodes.inspect(node, specs)
            for spec in [spec for spec in specs if spec.name in found]:
                self._note(spec, inspection := found[spec.name], node)
                if not inspection.problem or inspection.is_certain:
                    specs.remove(spec)

    def _usable(self) -> list[LiveNode]:
        return [node for node in self._nodes.by_name.values() if node.actor and not node.problem]

    def _note(self, spec: ModelSpec, inspection: Inspection, node: LiveNode) -> None:
        key, now = _key(spec), self._nodes.clock.now()
        self._due_at[key] = now + _RETRY_SECONDS if inspection.problem else math.inf
        is_sure = not inspection.problem or inspection.is_certain or _could_hold(node, spec)
        # Otherwise a worker is to be added first, which may mount what this node does not.
        if is_sure or not self._nodes.can_grow:
            self._found[key], self._found_at[key] = inspection, now
        elif now - self._found_at.get(key, now) > _FORGET_SECONDS:
            del self._found[key], self._found_at[key]

    async def download(self, spec: ModelSpec, parts: Sequence[Part], control_port: int) -> bool:
        """Starts it where it has not been started, never waits, and says whether all have it."""
        finished, ray = 0, self._nodes.ray
        for node in [self._nodes.by_name[part.node] for part in parts if spec.loads_weights]:
            self._downloading_at[node.info.id] = self._nodes.clock.now()
            with contextlib.suppress(CallFailed):
                if node.actor:
                    match await ray.call(node.actor, "download", spec, control_port, seconds=10):
                        case "":
                            finished += 1
                        case str(problem):
                            raise DownloadFailed(node.name, problem)
        return not spec.loads_weights or finished == len(parts)


def _could_hold(node: LiveNode, spec: ModelSpec) -> bool:
    return bool(node.info.gpus or (node.info.cpus and not (spec.gpu or spec.accelerator)))


def _key(spec: ModelSpec) -> bytes:
    return msgspec.json.encode([spec.source, spec.flags, spec.env])
