"""Spreads a model's replicas again once there is room, as after a node has returned."""

import math

from msgspec.structs import replace

from ...decisions.fleet.spreading import find_move
from ..model import Model
from ..nodes import Nodes
from ..placer import Placer
from ..reconciler import Reconciler
from ..replica import Replica
from ..states import Cause

_LOOK_SECONDS = 5.0
_SHUN_SECONDS = 3600.0  # a node on which a move has failed


class Spreading:
    """It marks one replica in the cluster at a time. The reconciler replaces it, new before old."""

    def __init__(self, reconciler: Reconciler, placer: Placer, nodes: Nodes) -> None:
        self._reconciler, self._placer, self._nodes = reconciler, placer, nodes
        self._now = nodes.clock.now
        self._look_at = 0.0
        self._found: Replica | None = None
        self._shunned: dict[tuple[str, str], float] = {}  # until when, by node's id and model

    def review(self) -> None:
        models = self._reconciler.models.values()
        for model in models:
            self._watch(model)
        if self._now() < self._look_at:
            return
        self._look_at, before = self._now() + _LOOK_SECONDS, self._found
        self._shunned = {
            key: at for key, at in self._shunned.items() if key[0] in self._nodes.by_id
        }
        is_calm = not any(r.outlook or r.is_moving for r in self._reconciler.replicas)
        self._found = next(filter(None, map(self._crowded, models)), None) if is_calm else None
        if self._found and before and self._found.spec.name == before.spec.name:  # it has lasted
            self._found.is_moving = True
            self._found.avoid = self._bad_nodes(self._found.spec.name)

    def _watch(self, model: Model) -> None:
        name, is_moving = model.wanted.name, any(r.is_moving for r in model.replicas)
        must_end = bool(model.stale)
        for replica in model.replicas:
            if replica.is_outlier:  # it would be sent back to the node that it was taken from
                self._shunned |= {(node.info.id, name): math.inf for node in replica.nodes}
            if is_moving and not replica.has_served:
                if replica.last_failure and (run := replica.last_run or replica.run):
                    until = self._now() + _SHUN_SECONDS
                    self._shunned |= {(id, name): until for id in run.record.node_ids}
                is_refused = replica.lacks_room or replica.reason.cause is Cause.ROOM_REFUSED
                must_end |= is_refused or bool(replica.last_failure)
        if must_end:
            for replica in model.replicas:
                replica.is_moving = False

    def _bad_nodes(self, model: str) -> frozenset[str]:
        nodes, now = self._nodes.alive, self._now()
        return frozenset(n.name for n in nodes if self._shunned.get((n.info.id, model), 0) > now)

    def _crowded(self, model: Model) -> Replica | None:
        own, replicas = model.replicas[::-1], self._reconciler.replicas  # the youngest first
        is_settled = len(own) == model.count > 1 and all(r.was_reached for r in own)
        if not is_settled or model.stale or any(r.is_outlier or not r.is_ready for r in own):
            return None
        spec, states = model.target, self._placer.states_now([model.target], replicas)
        if self._nodes.can_grow:  # an empty node is about to be given back
            states = [state for state in states if state.hosts]
        demand = replace(self._placer.demand(spec, states), avoid=self._bad_nodes(spec.name))
        held = [replica.run.held for replica in own if replica.run]
        move = find_move(demand, held, states, self._placer.sleepers(states))
        return own[move[0]] if move and self._placer.has_memory(spec, move[1]) else None
