"""Carries out `rollout.decide` for each model: it makes replicas, and retires them."""

import itertools
import re
from collections.abc import Sequence

from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.rollout import Member, decide
from .downloads import download
from .gateways import Gateways
from .model_life import ModelLife
from .nodes import LiveNode, Nodes
from .notes import ModelNote
from .placer import Placer
from .replica_life import ReplicaLife, Surroundings


class Reconciler:
    def __init__(
        self, nodes: Nodes, placer: Placer, gateways: Gateways, around: Surroundings
    ) -> None:
        self.models: dict[str, ModelLife] = {}
        self.replicas: dict[str, ReplicaLife] = {}
        self.gone: dict[str, ReplicaLife] = {}  # for their logs. Ids are reused, so these stay few
        self._nodes = nodes
        self._placer = placer
        self._gateways = gateways
        self._around = around

    def replicas_of(self, model: ModelLife) -> list[ReplicaLife]:
        return [r for r in self.replicas.values() if r.spec.name == model.wanted.name]

    def nodes_of(self, replica: ReplicaLife) -> list[LiveNode]:
        ids = replica.run.record.node_ids if replica.run else ()
        return [self._nodes.by_id[id] for id in ids if id in self._nodes.by_id]

    def want(self, specs: Sequence[ModelSpec], *, remove_others: bool) -> None:
        wanted = {spec.name: spec for spec in specs}
        for name, spec in wanted.items():
            self.models.setdefault(name, ModelLife(spec, ModelNote())).wanted = spec
        for name, model in list(self.models.items()):
            model.is_removed = name not in wanted and (remove_others or model.is_removed)
            if model.is_removed and not self.replicas_of(model):
                del self.models[name]
                self.gone = {id: r for id, r in self.gone.items() if r.spec.name != name}

    async def act(self) -> None:
        for id in [id for id, replica in self.replicas.items() if replica.state == "stopped"]:
            self.gone[id] = self.replicas.pop(id)
        for model in list(self.models.values()):
            own = self.replicas_of(model)
            model.scale(self._gateways.load(model.wanted.name, [replica.url for replica in own]))
            model.review(own)
            freeing = await self._who_could_make_room(model)
            members = [replace(self._member(model, r), frees_room=r in freeing) for r in own]
            if model.expects_room:
                members = [replace(member, lacks_room=False) for member in members]
            step = decide(model.count, members)
            for member in members:
                if member.id in step.retire:
                    model.is_replacing |= member.is_old
                    self.replicas[member.id].retire()
            for _ in range(step.start):
                life = ReplicaLife(self._new_id(model), model.target, self._around)
                self.replicas[life.id] = life

    def _member(self, model: ModelLife, replica: ReplicaLife) -> Member:
        nodes, url = self.nodes_of(replica), replica.url
        figures, is_stale = self._gateways.figures(url), not replica.spec.runs_like(model.target)
        is_drained = any(node.is_drained for node in nodes)
        # Once it has been reached it counts as serving, or a gateway that joins would condemn it.
        replica.was_reached = replica.state == "ready" and (
            replica.was_reached or is_stale or self._gateways.can_reach(url)
        )
        return Member(
            replica.id,
            is_serving=replica.was_reached,
            is_stale=is_stale,
            can_recover=replica.has_served and not replica.is_hopeless,
            is_drained=is_drained,
            must_go=any(node.is_leaving for node in nodes),
            is_leaving=replica.is_leaving,
            lacks_room=replica.lacks_room,
            warmth=figures.prompt_tokens_per_second + figures.requests,
        )

    async def _who_could_make_room(self, model: ModelLife) -> list[ReplicaLife]:
        """Old replicas to stop for a new version, once that is sure to fit and is on disk."""
        own, model.progress = self.replicas_of(model), ""
        new = [r for r in own if r.spec.runs_like(model.target) and not r.is_leaving]
        if model.can_go_back and (unfit := [r for r in new if r.cannot_load]):
            model.stop_roll(unfit[0].reason, for_now=True)
            return []
        blocked = next((replica for replica in new if replica.lacks_room), None)
        old = [replica for replica in own if replica not in new and replica.run]
        if blocked is None or not old or model.expects_room:
            return []
        everyone = list(self.replicas.values())
        alone = ([replica] for replica in old)
        for group in itertools.chain(alone, [old]):
            if parts := self._placer.room_without(blocked.spec, group, everyone):
                nodes = [self._nodes.by_name[part.node] for part in parts]
                fetched = await download(blocked.spec, nodes, self._around.control_port)
                if fetched.problem and model.can_go_back:
                    model.stop_roll(fetched.problem, for_now=True)
                elif not fetched.is_done:
                    model.progress = "Its weights are fetched before an old replica makes room."
                return group if fetched.is_done else []
        if model.can_go_back:
            model.stop_roll(blocked.reason, for_now=True)
        return []

    def _new_id(self, model: ModelLife) -> str:
        """The lowest that is free. One that stopped a roll keeps its id, and so its log."""
        name = model.wanted.name.rstrip("/").rpartition("/")[2]
        stem = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[:60]
        ids = (f"{stem.strip('-.') or 'model'}-{number}" for number in itertools.count())
        return next(id for id in ids if id not in self.replicas and id != model.discarded)
