"""Carries out `swapping.plan_swaps`: it tells replicas what they wait for, and retires others."""

import contextlib
from collections.abc import Sequence

from ...decisions.fleet.swapping import IDLE_SECONDS, Claim, Holder, Swap, Usage, plan_swaps
from ...decisions.placing.cluster import NodeState, Part, freed
from ...decisions.placing.placement import place
from ..model import Model
from ..model_files import DownloadFailed, ModelFiles
from ..nodes import Nodes
from ..placer import Booking, Placer
from ..reconciler import Reconciler
from ..replica import Context, Replica
from ..states import NO_REASON, Cause, Reason


class Swaps:
    def __init__(
        self,
        reconciler: Reconciler,
        placer: Placer,
        nodes: Nodes,
        files: ModelFiles,
        context: Context,
    ) -> None:
        self._reconciler, self._placer, self._nodes = reconciler, placer, nodes
        self._files, self._context = files, context
        self._swaps: dict[str, Swap] = {}

    def review(self) -> list[Booking]:
        """Call it just before placing: a replica that finds no room and has no outlook is
        hopeless, and gateways refuse the requests that they hold for it."""
        replicas = {replica.id: replica for replica in self._reconciler.replicas}
        self._swaps, is_contended = self._plan(list(replicas.values()))
        leaving = [replica for replica in replicas.values() if replica.gives_way_to and replica.run]
        outlooks = {}
        for id, swap in self._swaps.items():
            name = replicas[id].spec.name
            going = [*swap.giving_way, *(r.id for r in leaving if r.gives_way_to == name)]
            outlooks[id] = _outlook(swap, going)
            outlooks |= dict.fromkeys(swap.giving_way, Cause.TO_GIVE_WAY.of(name))
        for id, replica in replicas.items():
            replica.outlook = outlooks.get(id, NO_REASON)
        swaps = self._swaps.items() if is_contended else ()
        return [(replicas[id], swap.parts) for id, swap in swaps if swap.parts]

    async def act(self) -> None:
        self.review()
        replicas = {replica.id: replica for replica in self._reconciler.replicas}
        for id, swap in self._swaps.items():
            newcomer = replicas[id]
            if swap.giving_way and await self._has_weights(newcomer, swap.parts) and swap.is_due:
                for replica in map(replicas.__getitem__, swap.giving_way):
                    self._reconciler.models[replica.spec.name].give_way(replica, newcomer.spec.name)

    def has_room_soon(self, replica: Replica) -> bool:
        return replica.id in self._swaps and self._swaps[replica.id].is_due

    async def _has_weights(self, newcomer: Replica, parts: Sequence[Part]) -> bool:
        """They are fetched while the others still serve."""
        spec, port = newcomer.spec, self._context.options.control_port
        cold = [part for part in parts if not self._nodes.by_name[part.node].has_weights(spec)]
        with contextlib.suppress(DownloadFailed):  # its own start then says why
            if not await self._files.download(spec, cold, port):
                newcomer.outlook = Cause.DOWNLOADING_FIRST.of()
                return False
        return True

    def _plan(self, replicas: list[Replica]) -> tuple[dict[str, Swap], bool]:
        """And whether some that wait must go on waiting."""
        models = self._reconciler.models
        waiting = [replica.spec for replica in replicas if replica.needs_room]
        if not waiting or all(
            m.wanted.scaling.min == m.wanted.scaling.max for m in models.values()
        ):
            return {}, False
        states = self._placer.states_now(waiting, replicas)
        # A roll has rules of its own for room.
        settled = {name: m for name, m in models.items() if not any(r.run for r in m.stale)}
        claims = [claim for model in settled.values() for claim in self._claims(model, states)]
        usages = {name: usage for name, model in settled.items() if (usage := self._usage(model))}
        if not place([claim.demand for claim in claims], states).left_out:
            return {claim.id: Swap() for claim in claims if claim.is_urgent}, False
        later = freed(states, [p for r in replicas if r.run and r.is_leaving for p in r.run.held])
        hold_seconds = self._context.config().gateway.limits.start_seconds
        return plan_swaps(claims, usages, later, hold_seconds), True

    def _claims(self, model: Model, states: Sequence[NodeState]) -> list[Claim]:
        """One that only replaces another takes nobody's room, unless that one must leave."""
        waiting = (r for r in model.replicas if r.needs_room and not self._files.problem(r.spec))
        lately = self._context.clock.now() - self._context.config().gateway.limits.start_seconds / 4
        places = range(sum(not holder.is_drained for holder in model.holders), model.count)
        return [
            Claim(
                replica.id,
                self._placer.demand_for(replica, states),
                ahead,
                model.wanted.scaling.min,
                replica.waiting_since,
                is_pressing=replica.lacks_room and model.idle_seconds(ahead + 1) < IDLE_SECONDS,
                is_broken=replica.is_broken,
                expects_node=replica.awaits_node and replica.waiting_since > lately,
            )
            for ahead, replica in zip(places, waiting, strict=False)
        ]

    def _usage(self, model: Model) -> Usage | None:
        least, holders = model.wanted.scaling.min, model.holders
        # One beyond its count is taking over from another, which will then leave by itself.
        if not least < len(holders) <= model.count:
            return None
        idle = tuple(model.idle_seconds(count + 1) for count in range(len(holders)))
        return Usage(least, tuple(map(self._holder, holders)), idle)

    def _holder(self, replica: Replica) -> Holder:
        assert replica.run
        figures = self._context.gateways.figures(replica.urls)
        served = self._context.clock.now() - replica.ready_since
        return Holder(
            replica.id,
            tuple(replica.run.held),
            served if replica.is_ready and replica.was_reached else None,
            replica.start_seconds,
            figures.prompt_tokens_per_second + figures.requests,
        )


def _outlook(swap: Swap, going: list[str]) -> Reason:
    if not going:
        return Cause.IN_LINE.of()
    return (Cause.GETS_ROOM if swap.is_due else Cause.AWAITS_TURN).of(" and ".join(going))
