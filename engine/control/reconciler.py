"""Carries out `rollout.decide` for each model: it makes replicas, and retires them."""

import itertools
import re
from collections.abc import Sequence

from ..config.spec import ModelSpec
from ..decisions.fleet.rollout import Member, decide
from .model import Model
from .model_files import DownloadFailed, ModelFiles
from .notes import ModelNote
from .placer import Placer
from .replica import Context, Replica
from .states import NO_REASON, Cause, ReplicaState


class Reconciler:
    def __init__(self, placer: Placer, files: ModelFiles, context: Context) -> None:
        self.models: dict[str, Model] = {}
        self.gone: dict[str, Replica] = {}  # for their logs. Ids are reused, so these stay few
        self._placer, self._files, self._context = placer, files, context
        self._gateways = context.gateways

    @property
    def replicas(self) -> list[Replica]:
        return [replica for model in self.models.values() for replica in model.replicas]

    def model(self, spec: ModelSpec, note: ModelNote) -> Model:
        """The one of that name, which is made if it is new."""
        return self.models.setdefault(spec.name, Model(spec, note, self._context.clock))

    def add(self, id: str, spec: ModelSpec) -> Replica:
        self.models[spec.name].replicas.append(replica := Replica(id, spec, self._context))
        return replica

    def want(self, specs: Sequence[ModelSpec], *, remove_others: bool) -> None:
        for spec in specs:
            self.model(spec, ModelNote()).wanted = spec
        wanted = {spec.name for spec in specs}
        for name, model in list(self.models.items()):
            model.is_removed = name not in wanted and (remove_others or model.is_removed)
            if model.is_removed and not model.replicas:
                del self.models[name]
                self.gone = {id: r for id, r in self.gone.items() if r.spec.name != name}

    async def act(self) -> None:
        for name, model in self.models.items():
            for replica in [r for r in model.replicas if r.state is ReplicaState.STOPPED]:
                model.remove(replica)
                self.gone[replica.id] = replica
            model.scale(self._gateways.load(name, [replica.urls for replica in model.replicas]))
            model.review()
            model.choose_outlier(self._gateways)
            freeing = await self._who_could_make_room(model)
            members = {r: self._member(model, r, r in freeing) for r in model.replicas}
            step = decide(model.count, list(members.values()))
            for replica, member in members.items():
                if member.id in step.retire:
                    model.is_replacing |= member.is_old
                    replica.retire()
                    self._context.metrics.failures.labels(name).inc(member.is_outlier)
            for _ in range(step.start):
                # An outlier's fault may be its node's.
                old = [r for r in model.replicas if r.is_outlier or r.is_moving]
                avoid = (name for r in old for name in (*r.avoid, *(n.name for n in r.nodes)))
                self.add(self._new_id(model), model.target).avoid = frozenset(avoid)

    def _member(self, model: Model, replica: Replica, frees_room: bool) -> Member:
        figures = self._gateways.figures(replica.urls)
        is_stale = replica.is_outdated or not replica.spec.runs_like(model.target)
        is_drained = replica.is_drained
        # Once it has been reached it counts as serving, or a gateway that joins would condemn it.
        replica.was_reached = replica.is_ready and (
            replica.was_reached or is_stale or is_drained or self._gateways.can_reach(replica.urls)
        )
        return Member(
            replica.id,
            is_serving=replica.was_reached,
            is_stale=is_stale,
            can_recover=replica.has_served and not model.is_hopeless(replica),
            is_drained=is_drained,
            is_outlier=replica.is_outlier,
            is_moving=replica.is_moving,
            must_go=any(node.is_leaving for node in replica.nodes),
            is_leaving=replica.is_leaving,
            lacks_room=replica.lacks_room and not (model.expects_room or replica.awaits_node),
            frees_room=frees_room,
            warmth=figures.prompt_tokens_per_second + figures.requests,
        )

    async def _who_could_make_room(self, model: Model) -> list[Replica]:
        """Old replicas to stop for a new version, once that is sure to fit and is on disk."""
        stale, model.progress = model.stale, NO_REASON
        blocked = next((r for r in model.replicas if r.is_blocked and r not in stale), None)
        if blocked is None:
            return []
        if blocked.reason.cause is Cause.CANNOT_LOAD:
            model.stop_roll(blocked.reason, for_now=True)
            return []
        old = [replica for replica in stale if replica.run]
        if not old or model.expects_room:
            return []
        group, parts = self._placer.room_in_place_of(blocked.spec, old, self.replicas)
        if not group:
            model.stop_roll(blocked.reason, for_now=True)
            return []
        try:
            if await self._files.download(blocked.spec, parts, self._context.options.control_port):
                return group
            model.progress = Cause.DOWNLOADING.of()
        except DownloadFailed as failure:
            model.stop_roll(Cause.DOWNLOAD_FAILED.of(*failure.args), for_now=True)
        return []

    def _new_id(self, model: Model) -> str:
        """The lowest that is free. One that stopped a roll keeps its id, and so its log."""
        name = model.wanted.name.rstrip("/").rpartition("/")[2]
        stem = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[:60].strip("-.") or "model"
        taken = {model.discarded, *(replica.id for replica in self.replicas)}
        return next(id for n in itertools.count() if (id := f"{stem}-{n}") not in taken)
