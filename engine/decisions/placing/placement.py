"""Which nodes and cards each replica gets. `warmgate plan` and the controller both ask here."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from .cards import order_of_asking, take
from .cluster import WHOLE, NodeState, Part
from .demand import Demand

# Bounds the search that follows when the greedy answer leaves a replica out, in nodes looked at.
_SEARCH_BUDGET = 30_000
_MAX_SEARCHED_REPLICAS = 200


class Placement(Struct, frozen=True):
    placed: dict[int, tuple[Part, ...]]  # by position among the demands, in the order of reserving
    left_out: list[int]
    after: list[NodeState]
    work: int  # nodes looked at


Choice = tuple[int, tuple[int, ...]]  # ranks per part, and the node of each part


def place(
    demands: Sequence[Demand], nodes: Sequence[NodeState], asleep: Sequence[Demand] = ()
) -> Placement:
    """`asleep`: models with no replica now. Room is kept for them, unless others need it."""
    if large := [demand for demand in asleep if demand.gpu >= WHOLE and demand.ranks > 1]:
        board = _Board([*demands, *large], nodes)
        board.fill(_by_size([*demands, *large]))
        board.keep_first(len(demands))
        if not (placement := board.result()).left_out:
            return placement
    by_size = _by_size(demands)
    board = _Board(demands, nodes)
    if board.fill(by_size):
        return board.result()
    board = _Board(demands, nodes)
    possible = [i for i in by_size if next(board.choices(i), None)]
    if not (board.might_hold(possible) and board.search(possible)):
        # Something must wait. No model gets a second replica before every model has a first.
        seen = Counter({demand.model: 0 for demand in demands})
        for state in nodes:
            seen.update(state.hosts)
        turn = {}
        for i in possible:
            turn[i] = seen[demands[i].model] > 0
            seen[demands[i].model] += 1
        board.fill(sorted(possible, key=turn.__getitem__))
    return board.result()


def _by_size(demands: Sequence[Demand]) -> list[int]:
    """Large replicas go first, so that spreading the small ones strands no GPUs."""
    return sorted(
        range(len(demands)), key=lambda i: (-demands[i].gpu * demands[i].ranks, -demands[i].cpus)
    )


class _Board:
    def __init__(self, demands: Sequence[Demand], nodes: Sequence[NodeState]) -> None:
        self._demands = demands
        self._nodes = nodes
        self._cpus = [state.free_cpus for state in nodes]
        self._gpus = [sum(state.free_cards) for state in nodes]
        self._host_caches = [0.0] * len(nodes)  # In GiB, of those that are placed here.
        self._asked: list[tuple[int, ...]] = [()] * len(nodes)  # GPU amounts, the largest first
        self._hosts = [Counter(state.hosts) for state in nodes]
        self._chosen: dict[int, Choice] = {}
        self._suitable: dict[Demand, list[int]] = {}
        self._work = 0
        self._most_cpus = max((int(s.node.cpus * WHOLE) for s in nodes if not s.problem), default=0)

    def fill(self, order: Sequence[int]) -> bool:
        hopeless = set()
        for index in order:
            if self._demands[index] in hopeless:
                continue
            if choice := next(self.choices(index), None):
                self._put(index, choice)
            else:
                hopeless.add(self._demands[index])
        return not hopeless

    def keep_first(self, count: int) -> None:
        for index in [index for index in self._chosen if index >= count]:
            self._lift(index)
        self._demands = self._demands[:count]

    def might_hold(self, order: Sequence[int]) -> bool:
        wanted = [self._demands[i] for i in order]
        return (
            len(wanted) <= _MAX_SEARCHED_REPLICAS
            and sum(d.gpu * d.ranks for d in wanted) <= sum(self._gpus)
            and sum(d.cpus for d in wanted) <= sum(self._cpus)
        )

    def search(self, order: Sequence[int]) -> bool:
        if not order:
            return True
        tried = set()
        for choice in self.choices(order[0]):
            self._work += len(choice[1])
            if self._work > _SEARCH_BUDGET:
                break
            # Nodes that are alike lead to the same end.
            alike = choice[0], tuple(sorted(self._likeness(n) for n in choice[1]))
            if alike not in tried:
                tried.add(alike)
                self._put(order[0], choice)
                if self.search(order[1:]):
                    return True
                self._lift(order[0])
        return False

    def choices(self, index: int) -> Iterator[Choice]:
        """Every way to place a replica now, the best first."""
        demand = self._demands[index]
        if demand not in self._suitable:
            self._suitable[demand] = [
                n for n, state in enumerate(self._nodes) if not demand.objection(state)
            ]
        suitable = self._suitable[demand]
        for per_part in demand.shapes(self._most_cpus):
            self._work += len(suitable)
            amount = demand.gpu * per_part
            roomy = [
                n for n in suitable if self._gpus[n] >= amount and self._cpus[n] >= demand.cpus
            ]
            if size := demand.host_cache_gib * per_part:
                roomy = [n for n in roomy if self._free_shared_gib(n) >= size]
            roomy.sort(key=lambda n: self._rank(n, demand))
            if per_part == demand.ranks:
                yield from ((per_part, (n,)) for n in roomy if self._takes(n, amount))
                continue
            for group in self._partners([n for n in roomy if self._takes(n, amount)], demand):
                yield from ((per_part, some) for some in self._deals(group, demand, per_part))

    def _deals(self, nodes: list[int], demand: Demand, per_part: int) -> Iterator[tuple[int, ...]]:
        """The node of each part. Kernels for expert parallel like every node to have as many."""
        parts, counts = demand.ranks // per_part, demand.parts_per_node(per_part, self._most_cpus)
        room = {n: min(self._room(n, demand, per_part), max(counts)) for n in nodes}
        for each in counts:
            for some in itertools.combinations(
                [n for n in nodes if room[n] >= each], parts // each
            ):
                yield some * each
        if max(counts) > 1 and sum(room.values()) >= parts:
            roomiest = sorted(nodes, key=lambda n: -room[n])
            yield tuple(n for n in roomiest for _ in range(room[n]))[:parts]

    def _room(self, n: int, demand: Demand, per_part: int) -> int:
        """For how many of its parts. Only whole cards are ever taken by several."""
        if demand.data_parallel == 1:
            return 1
        asked, most = self._asked[n], demand.data_parallel
        if demand.cpus:
            most = min(most, self._cpus[n] // demand.cpus)
        if size := demand.host_cache_gib * per_part:
            most = int(min(most, self._free_shared_gib(n) / size))
        if amount := demand.gpu * per_part:
            for count in range(most):
                asked = tuple(sorted((*asked, amount), reverse=True))
                if order_of_asking(self._nodes[n].free_cards, asked) is None:
                    return count
        return most

    def _free_shared_gib(self, n: int) -> float:
        return self._nodes[n].free_shared_gib - self._host_caches[n]

    def _partners(self, nodes: Sequence[int], demand: Demand) -> list[list[int]]:
        """One engine's ranks must be the same vLLM, and are best on one kind of card."""
        by_version, by_card = defaultdict(list), defaultdict(list)
        for n in nodes:
            node, version = self._nodes[n].node, self._nodes[n].engines.get(demand.model)
            by_version[version].append(n)
            by_card[version, node.accelerator, round(node.gpu_memory_gib or 0)].append(n)
        are_mixed = demand.gpu and len(by_card) > len(by_version)
        return [*(by_card.values() if are_mixed else ()), *by_version.values()]

    def _rank(self, n: int, demand: Demand) -> tuple[bool, int, int, int, int]:
        avoided = self._nodes[n].node.name in demand.avoid
        own, warmth = (
            self._hosts[n].get(demand.model, 0),
            self._nodes[n].warmth.get(demand.model, 0),
        )
        # The tightest fit for GPU replicas, and for the others the nodes with the fewest GPUs.
        return avoided, own, -warmth, self._gpus[n], -self._cpus[n]

    def _takes(self, n: int, amount: int) -> bool:
        if not amount:
            return True
        asked = tuple(sorted((*self._asked[n], amount), reverse=True))
        return order_of_asking(self._nodes[n].free_cards, asked) is not None

    def _likeness(self, n: int) -> str:
        state = self._nodes[n]
        kind = state.node.accelerator, state.node.gpu_memory_gib, state.unfit_for, state.engines
        return repr(
            (
                kind,
                self._cpus[n],
                self._free_shared_gib(n),
                sorted(state.free_cards),
                self._asked[n],
            )
        )

    def _put(self, index: int, choice: Choice) -> None:
        self._chosen[index] = choice
        self._book(self._demands[index], choice, 1)

    def _lift(self, index: int) -> None:
        self._book(self._demands[index], self._chosen.pop(index), -1)

    def _book(self, demand: Demand, choice: Choice, sign: int) -> None:
        amount = demand.gpu * choice[0]
        for n in choice[1]:
            self._cpus[n] -= sign * demand.cpus
            self._gpus[n] -= sign * amount
            self._host_caches[n] += sign * demand.host_cache_gib * choice[0]
            self._hosts[n][demand.model] += sign
            asked = list(self._asked[n])
            if amount and sign > 0:
                asked.append(amount)
            elif amount:
                asked.remove(amount)
            self._asked[n] = tuple(sorted(asked, reverse=True))

    def _order_of_reserving(self) -> list[int]:
        """Whole cards first. A share has one node, so each node can have its own order."""
        order = []
        shares: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for index, (_, nodes) in self._chosen.items():
            if 0 < self._demands[index].gpu < WHOLE:
                shares[nodes[0], self._demands[index].gpu].append(index)
            else:
                order.append(index)
        for n, state in enumerate(self._nodes):
            amounts = order_of_asking(state.free_cards, self._asked[n]) or ()
            order += [shares[n, amount].pop(0) for amount in amounts if amount < WHOLE]
        return order

    def result(self) -> Placement:
        cards = [state.free_cards for state in self._nodes]
        placed = {}
        for index in self._order_of_reserving():
            demand, (per_part, nodes) = self._demands[index], self._chosen[index]
            amount, parts = demand.gpu * per_part, []
            for n in sorted(nodes):
                given: tuple[int, ...] = ()
                if amount:
                    taken = take(cards[n], amount)
                    assert taken
                    cards[n], given = taken
                name = self._nodes[n].node.name
                parts.append(
                    Part(
                        name,
                        per_part,
                        amount / WHOLE,
                        demand.cpus / WHOLE,
                        given,
                        demand.host_cache_gib * per_part,
                    )
                )
            placed[index] = tuple(parts)
        after = [
            replace(
                state,
                free_cpus=self._cpus[n],
                free_cards=cards[n],
                hosts=+self._hosts[n],
                host_cache_gib=state.host_cache_gib + self._host_caches[n],
            )
            for n, state in enumerate(self._nodes)
        ]
        left_out = [i for i in range(len(self._demands)) if i not in placed]
        return Placement(placed, left_out, after, self._work)
