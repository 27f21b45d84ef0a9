"""Keeps a request with Ray's autoscaler for each replica that lacks room, and lets idle nodes go.

A request is a placement group that Ray cannot grant on today's nodes. Once a new node lets Ray
grant it, it is cancelled, and placement decides what runs there.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...config.spec import ModelSpec
from ...decisions.fleet.growth import Limit, NoGrowth, Request, requests_for, requests_in_groups
from ...decisions.placing.cluster import NodeState
from ...decisions.placing.demand import Demand, is_kind
from ...decisions.placing.placement import place
from ..model_files import ModelFiles
from ..nodes import LiveNode, Nodes
from ..placer import Placer
from ..ray_api import CallFailed
from ..reconciler import Reconciler
from ..replica import Context
from ..states import NO_REASON, Cause, Reason
from .swaps import Swaps

_MOST_REQUESTS = 64  # at a time. The others follow as nodes come
_VERDICT_SECONDS = 12.0  # the autoscaler looks every five
_MOST_USELESS_NODES = 3
_LIMITS = {Limit.GROUPS_FULL: Cause.GROUPS_FULL, Limit.NO_GROUP_SUITS: Cause.NO_GROUP_SUITS}


@dataclass
class _Pending:
    request: Request
    id: str
    made_at: float


class Autoscaler:
    def __init__(
        self,
        reconciler: Reconciler,
        placer: Placer,
        swaps: Swaps,
        nodes: Nodes,
        files: ModelFiles,
        context: Context,
    ) -> None:
        self._reconciler, self._placer, self._swaps, self._nodes = reconciler, placer, swaps, nodes
        self._files, self._gateways, self._config = files, context.gateways, context.config
        self._ray, self._now = nodes.ray, nodes.clock.now
        # All by replica.
        self._answers: dict[str, Request | Reason] = {}
        self._pending: dict[str, _Pending] = {}
        self._refused: set[str] = set()
        self._granted: dict[str, Request] = {}  # the last
        self._question: object = None  # behind `_answers`
        # A pod of each group, with the models that it has judged.
        self._seen: dict[str, tuple[NodeState, Sequence[ModelSpec]]] = {}
        # By model's version: the nodes that were there before it waited, and the unfit ones since.
        self._older: dict[str, set[str]] = {}
        self._useless: defaultdict[str, set[str]] = defaultdict(set)
        self._hosted_at: dict[str, float] = {}  # by node's id: when it last held a replica

    async def collect(self) -> None:
        """Takes Ray's answers, and so frees the room of requests that have been granted."""
        if not self._pending:
            return
        granted = {}
        for key, pending in self._pending.items():
            nodes = await self._ray.granted_on(pending.id)
            if nodes and self._nodes.by_id.keys() >= set(nodes):
                granted[key] = pending.request
        if granted:
            self._granted |= granted
            # Ray would give the freed room to another request. `act` makes those again.
            for key in sorted(self._pending, key=granted.__contains__):
                await self._cancel(key)
        elif self._nodes.can_grow:
            refused = await self._ray.refused([pending.id for pending in self._pending.values()])
            for key, pending in self._pending.items():
                if pending.id in refused:
                    self._refused.add(key)
                elif self._now() - pending.made_at > _VERDICT_SECONDS:
                    self._refused.discard(key)

    def review(self) -> None:
        """Tells each waiting replica whether a node will come. Call it just before placing."""
        self._plan()
        self._refused &= self._answers.keys()
        limit = self._config().gateway.limits.start_seconds
        for replica in self._reconciler.replicas:
            answer = self._answers.get(replica.id)
            if not (self._nodes.can_grow and replica.needs_room):
                replica.growth = NO_REASON
            elif isinstance(answer, Reason):
                replica.growth = answer
            elif replica.id in self._refused:
                replica.growth = Cause.NODE_REFUSED.of()
            elif self._now() - replica.waiting_since > limit:
                replica.growth = Cause.NODE_OVERDUE.of(limit)
            else:
                replica.growth = Cause.NODE_COMING.of()

    async def act(self) -> None:
        self.review()
        requests = ((k, one) for k, one in self._answers.items() if isinstance(one, Request))
        wanted = dict(list(requests)[:_MOST_REQUESTS])
        with contextlib.suppress(CallFailed):
            for key in [k for k, old in self._pending.items() if old.request != wanted.get(k)]:
                await self._cancel(key)
            for key in [key for key in wanted if key not in self._pending]:
                not_on = [self._nodes.by_name[name].info.id for name in wanted[key].not_on]
                id = await self._ray.request_room(wanted[key].bundles, not_on)
                self._pending[key] = _Pending(wanted[key], id, self._now())
        used = {node.info.id for replica in self._reconciler.replicas for node in replica.nodes}
        kept = {id: at for id, at in self._hosted_at.items() if id not in used}
        self._hosted_at = {id: kept.get(id, self._now()) for id in self._nodes.by_id}

    def keeps(self, node: LiveNode) -> bool:
        """Whether it needs our actor. With any actor, a node is not idle to Ray."""
        replicas = self._reconciler.replicas
        if node.info.id == self._ray.node_id or any(node in replica.nodes for replica in replicas):
            return True
        if not self._nodes.can_grow:  # then it may as well tell us when it has been mended
            return not all(replica.is_ready for replica in replicas)
        # Not for ever: while a gateway is ready, a load balancer keeps sending it requests.
        empty_for = self._now() - self._hosted_at.get(node.info.id, self._now())
        is_recent = empty_for < self._config().gateway.limits.start_seconds
        is_relaying = is_recent and self._gateways.has_requests(node.info.address)
        return is_relaying or self._files.needs(node)

    async def _cancel(self, key: str) -> None:
        pending = self._pending[key]
        nodes = await self._ray.granted_on(pending.id)
        for id, held in zip(nodes, pending.request.bundles, strict=False):
            if node := self._nodes.by_id.get(id):
                node.give_back(held.get("CPU", 0), held.get("GPU", 0), self._now())
        await self._ray.cancel_request(pending.id)
        del self._pending[key]

    def _wanted(self) -> dict[str, ModelSpec]:
        replicas, models = self._reconciler.replicas, self._reconciler.models
        waiting = (r for r in replicas if not (r.run or r.is_leaving))
        specs = {replica.id: replica.spec for replica in waiting}
        # A new version that has found no room has no replica until it is tried again.
        specs |= {
            f"{name} (new)": model.wanted for name, model in models.items() if model.is_trying
        }
        swapping = {replica.id for replica in replicas if self._swaps.has_room_soon(replica)}
        usable = {key: spec for key, spec in specs.items() if not self._files.problem(spec)}
        return {key: spec for key, spec in usable.items() if key not in swapping}

    def _plan(self) -> None:
        nodes, specs = self._nodes, self._wanted()
        self._granted = {key: one for key, one in self._granted.items() if key in specs}
        if not specs:
            self._answers, self._question = {}, None
            return
        states = []
        for state in self._placer.states_now(list(specs.values()), self._reconciler.replicas):
            node = nodes.by_name[state.node.name]
            if node.problem.cause is Cause.NODE_UNCHECKED and not node.is_drained:
                states.append(replace(state, problem=""))  # it may be the one that was asked for
            elif node.info.alive:
                states.append(state)
                self._learn(node, state)
        demands = {key: self._placer.demand(spec, states) for key, spec in specs.items()}
        sizes, seen = Counter(node.info.group for node in nodes.alive), self._seen_pods()
        question = demands, states, nodes.groups, sizes, seen, dict(self._granted)
        if question != self._question:
            self._question = question
            self._answers = self._answer(demands, states, sizes, seen)
        if not nodes.groups:
            self._give_up_on_useless_nodes(specs, demands, states)

    def _answer(
        self,
        demands: Mapping[str, Demand],
        states: Sequence[NodeState],
        sizes: Mapping[str, int],
        seen: Mapping[str, NodeState],
    ) -> dict[str, Request | Reason]:
        placement, keys = place(list(demands.values()), states), list(demands)
        lacking = {keys[index]: demands[keys[index]] for index in placement.left_out}
        question = list(lacking.values()), placement.after
        groups, answers = self._nodes.groups, dict[str, Request | Reason]()
        found = requests_in_groups(*question, groups, sizes, seen) if groups else None
        for key, one in zip(lacking, found or requests_for(*question), strict=True):
            if isinstance(one, NoGrowth):
                answers[key] = _LIMITS[one.limit].of(one.groups)
            elif one == self._granted.get(key):  # Ray finds room where placement finds none
                answers[key] = replace(one, not_on=tuple(state.node.name for state in states))
            else:
                answers[key] = one
        return answers

    def _learn(self, node: LiveNode, state: NodeState) -> None:
        if node.info.group and not node.problem:
            pod = replace(NodeState.empty(state.node), unfit_for=state.unfit_for)
            self._seen[node.info.group] = pod, node.asked

    def _seen_pods(self) -> dict[str, NodeState]:
        """What a pod has said of a model holds until the model is changed."""
        pods, models = {}, self._reconciler.models
        for group, (pod, judged) in self._seen.items():
            same = {
                s.name for s in judged if s.name in models and s.runs_like(models[s.name].target)
            }
            unfit = {name: why for name, why in pod.unfit_for.items() if name in same}
            pods[group] = replace(pod, unfit_for=unfit)
        return pods

    def _give_up_on_useless_nodes(
        self,
        specs: Mapping[str, ModelSpec],
        demands: Mapping[str, Demand],
        states: Sequence[NodeState],
    ) -> None:
        """Without the chart's groups, Ray cannot be told to add another kind. It would add such
        nodes, remove them as idle, and add them again for ever."""
        ids = {s.node.name: self._nodes.by_name[s.node.name].info.id for s in states}
        asking = {specs[key].version: demands[key] for key in self._answers}
        versions = (spec.version for spec in specs.values())
        self._older = {version: self._older.get(version, {*ids.values()}) for version in versions}
        for version, demand in asking.items():
            new = [s for s in states if ids[s.node.name] not in self._older[version]]
            if kind := demand.accelerator:  # one of another kind has come for another model
                new = [state for state in new if is_kind(state.node.accelerator, kind)]
            unfit = (s for s in new if not s.problem and demand.objection(s))
            self._useless[version] |= {ids[state.node.name] for state in unfit}
        for key in self._answers:
            if len(self._useless[specs[key].version]) >= _MOST_USELESS_NODES:
                self._answers[key] = Cause.NODES_USELESS.of(_MOST_USELESS_NODES)
