"""Changes that would let waiting replicas fit. Each is tried before it is offered.

No two fixes count on the same room, so together they make everything fit.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from ..models.facts import USABLE_SHARE
from .cluster import WHOLE, Node, NodeState, Part, freed
from .demand import Demand
from .placement import place

# A fifth more than the weights, so that there is room for a cache.
_CACHE_MARGIN = 1.2
_LEAST_SHARE = WHOLE // 100
_MOST_GPUS_IN_A_NODE = 8
# Bounds the trials, in replicas times nodes. Past it come only the fixes that need none.
_BUDGET = 100_000

Edit = tuple[str, dict[Demand, Demand]]  # in words, and what it makes of some models


def count(amount: float, thing: str) -> str:
    return f"{amount:g} {thing}{'s' if amount > 1 or amount == 0 else ''}"


def fixes(
    waiting: Sequence[Demand], held: Sequence[tuple[Demand, Part]], nodes: Sequence[NodeState]
) -> dict[str, str]:
    """By model. `nodes` are what `held` has left."""
    wanted = Counter(replace(demand, avoid=frozenset()) for demand in waiting)
    trials = _Trials(held, nodes, {demand.model for demand in wanted})
    if len(wanted) > 1 and (for_all := trials.edit(wanted, trials.room_from_neighbours(wanted))):
        return dict.fromkeys((demand.model for demand in wanted), for_all)
    found: dict[str, str] = {}
    for demand, number in wanted.items():
        if demand.model not in found:
            found[demand.model] = trials.fix(demand, number)
    return found


class _Trials:
    def __init__(
        self, held: Sequence[tuple[Demand, Part]], nodes: Sequence[NodeState], waiting: set[str]
    ) -> None:
        self._nodes = list(nodes)
        self._parts: defaultdict[Demand, list[Part]] = defaultdict(list)
        for demand, part in held:
            self._parts[replace(demand, avoid=frozenset())].append(part)
        self._spoken_for = waiting  # models that have a fix of their own, or are part of one
        self._work = 0

    def fix(self, demand: Demand, number: int) -> str:
        wanted = {demand: number}
        edits = itertools.chain(self.room_from_neighbours(wanted), self._own_edits(demand, number))
        if found := self.edit(wanted, edits):
            return found
        if self._parts.get(demand):
            return f"lower `replicas` by {number} for {demand.model}, or add nodes"
        if found := self.edit(wanted, self._equal_shares(demand)):
            return found
        if all(state.problem or demand.model in state.unfit_for for state in self._nodes):
            return "mend one of these nodes, or add one that suits it"
        if demand.gpu and not any(state.node.gpus for state in self._nodes):
            return f"add {self._new_nodes(demand, number)}, or set `gpu: 0` to run it on CPUs"
        return f"add {self._new_nodes(demand, number)}, or free as much"

    def edit(self, wanted: Mapping[Demand, int], edits: Iterable[Edit]) -> str | None:
        """Takes the first that makes room for all that is wanted."""
        for text, edited in edits:
            if self._work > _BUDGET:
                break
            again = {d: sum(p.ranks for p in self._parts.get(d, ())) // d.ranks for d in edited}
            demands = [edited.get(d, d) for d in (Counter(wanted) + Counter(again)).elements()]
            stopped = [part for demand in edited for part in self._parts.get(demand, ())]
            if self._take(demands, freed(self._nodes, stopped)):
                self._spoken_for |= {demand.model for demand in edited}
                return text
        return None

    def _take(self, demands: list[Demand], nodes: list[NodeState]) -> bool:
        self._work += (len(demands) + 2) * len(nodes)
        placement = place(demands, nodes)
        self._work += placement.work
        if not placement.left_out:
            self._nodes = placement.after[: len(self._nodes)]
        return not placement.left_out

    def _neighbours(self) -> list[Demand]:
        return [demand for demand in self._parts if demand.model not in self._spoken_for]

    def room_from_neighbours(self, wanted: Mapping[Demand, int]) -> Iterator[Edit]:
        """A larger model gives up what the first few of the wanted replicas lack."""
        each = list(Counter(wanted).elements())
        states = {state.node.name: state for state in self._nodes}
        for other in self._neighbours():
            parts = self._parts[other]
            if other.ranks == 1 and all(0 < d.gpu < other.gpu for d in each):
                rooms = {other.gpu + states[p.node].free_cards[c] for p in parts for c in p.cards}
                for share in _left_over(rooms, [d.gpu for d in each], _LEAST_SHARE, other.gpu):
                    text = f"lower `gpu` to {share / WHOLE:g} for {other.model}"
                    yield text, {other: replace(other, gpu=share)}
            if all(0 < d.cpus < other.cpus for d in each):
                rooms = {other.cpus + states[part.node].free_cpus for part in parts}
                for cpus in _left_over(rooms, [d.cpus for d in each], WHOLE, other.cpus):
                    text = f"lower `cpus` to {cpus / WHOLE:g} for {other.model}"
                    yield text, {other: replace(other, cpus=cpus)}

    def _own_edits(self, demand: Demand, number: int) -> Iterator[Edit]:
        usable = [state for state in self._nodes if not state.problem]
        changes = itertools.chain(
            _asking_less(demand, number, usable), _more_memory(demand, usable)
        )
        return ((f"{text} for {demand.model}", {demand: changed}) for text, changed in changes)

    def _equal_shares(self, demand: Demand) -> Iterator[Edit]:
        """Without `gpu`, even a small model takes a whole card."""
        whole = [d for d in (*self._neighbours(), demand) if (d.gpu, d.ranks) == (WHOLE, 1)]
        if demand in whole:
            for other in sorted(whole[:-1], key=lambda other: other.weights_gib):
                halves = {one: replace(one, gpu=WHOLE // 2) for one in (other, demand)}
                yield f"set `gpu: 0.5` for both {other.model} and {demand.model}", halves

    def _new_nodes(self, demand: Demand, number: int) -> str:
        most_cpus = max((int(s.node.cpus * WHOLE) for s in self._nodes), default=0)
        per_part = demand.shapes(most_cpus)[0]
        all_gpus = math.ceil(demand.gpu * demand.ranks * number / WHOLE)
        versions = (s.engines for s in self._nodes if not demand.objection(s))
        engines, cpus = next(versions, {}), demand.cpus * number / WHOLE
        cpus *= demand.data_parallel
        for gpus in range(1, min(all_gpus, _MOST_GPUS_IN_A_NODE) + 1):
            extra = NodeState.empty(Node("", cpus, gpus, accelerator=demand.accelerator))
            nodes = [*self._nodes, replace(extra, engines=engines)]
            if self._work <= _BUDGET and self._take([demand] * number, nodes):
                return f"a node with {_equipment(demand, gpus, cpus)}"
        counts = demand.parts_per_node(per_part, most_cpus)
        parts = next(n for n in counts if n == 1 or n * per_part <= _MOST_GPUS_IN_A_NODE)
        gpus = math.ceil(demand.gpu * per_part * parts / WHOLE)
        equipment = _equipment(demand, gpus, demand.cpus * parts / WHOLE)
        several = number * demand.ranks // (per_part * parts)
        return (
            f"{several} nodes, each with {equipment}" if several > 1 else f"a node with {equipment}"
        )


def _left_over(rooms: set[int], amounts: list[int], least: int, below: int) -> list[int]:
    left = {room - taken for room in rooms for taken in itertools.accumulate(amounts)}
    return sorted((amount for amount in left if least <= amount < below), reverse=True)


def _asking_less(
    demand: Demand, number: int, nodes: Sequence[NodeState]
) -> Iterator[tuple[str, Demand]]:
    sharing = sorted({1, number})
    amounts = {state.free_cpus // n // WHOLE for state in nodes for n in sharing}
    for cpus in sorted((c for c in amounts if 0 < c * WHOLE < demand.cpus), reverse=True)[:4]:
        yield f"lower `cpus` to {cpus}", replace(demand, cpus=cpus * WHOLE)
    largest = max((free for state in nodes for free in state.free_cards), default=0)
    if demand.ranks == 1 and _LEAST_SHARE <= largest < demand.gpu:
        yield f"lower `gpu` to {largest / WHOLE:g}", replace(demand, gpu=largest)
    sizes = {state.node.shared_memory_gib or 0 for state in nodes}
    rooms = {size / n for size in sizes for n in range(1, 9)}
    wanted = demand.host_cache_gib * demand.ranks
    for gib in sorted({int(room) for room in rooms if 1 <= room < wanted}, reverse=True)[:8]:
        text = f"enlarge /dev/shm, or lower `host_cache` to {gib}GiB"
        yield text, replace(demand, host_cache_gib=gib / demand.ranks)
    if wanted:
        yield "enlarge /dev/shm, or drop `host_cache`", replace(demand, host_cache_gib=0)
    if demand.accelerator:
        yield "drop `accelerator`", replace(demand, accelerator=None)


def _more_memory(demand: Demand, nodes: Sequence[NodeState]) -> Iterator[tuple[str, Demand]]:
    if demand.usable < USABLE_SHARE:
        text = f"raise `gpu_memory_utilization` to {USABLE_SHARE}"
        yield text, replace(demand, usable=USABLE_SHARE)
    sizes = {s.node.gpu_memory_gib for s in nodes if s.node.gpus and s.node.gpu_memory_gib}
    for margin, memory in itertools.product((_CACHE_MARGIN, 1), sorted(sizes, reverse=True)):
        cards = margin * demand.weights_gib / (memory * demand.usable)
        if demand.ranks == 1 and 0 < demand.gpu < cards * WHOLE <= WHOLE:
            share = math.ceil(cards * 20) * WHOLE // 20 if margin > 1 else WHOLE
            yield f"raise `gpu` to {share / WHOLE:g}", replace(demand, gpu=share)
        elif demand.gpu and cards > demand.ranks:
            stages = math.ceil(cards / (demand.ranks // demand.pipeline_parallel))
            text = f"set {'`gpu: 1` and ' * (demand.gpu < WHOLE)}`pipeline_parallel: {stages}`"
            yield text, replace(demand, gpu=WHOLE, pipeline_parallel=stages)


def _equipment(demand: Demand, gpus: int, cpus: float) -> str:
    if not gpus:
        return count(cpus or 1, "CPU")
    text = count(gpus, f"{demand.accelerator} GPU" if demand.accelerator else "GPU")
    if demand.weights_gib:
        each = demand.weights_gib / demand.ranks / (demand.gpu / WHOLE * demand.usable)
        text += f" of at least {math.ceil(each * _CACHE_MARGIN)} GiB"
    return f"{text} and {count(cpus, 'CPU')}" if cpus else text
