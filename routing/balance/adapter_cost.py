"""What it costs to send a request to a replica that must first load its adapter.

Costs are in tokens of prefill, as in `prefix_policy.py`. They are estimates, and were not measured
on a GPU.
"""

from collections.abc import Sequence

from .replica import Replica
from .slots import Popularity

# The engine stands still while it reads an adapter.
LOAD = 2000.0
# At most, for pushing out an adapter that is used more, and so will soon be loaded again.
EVICTION = 4 * LOAD
# The request would wait until all requests of some other adapter have ended.
NO_SLOT = 10 * LOAD
# A load is free once each holder runs so many more of the adapter's requests.
SPREADS_AT = 12


class AdapterCost:
    def __init__(self, adapter: int, replicas: Sequence[Replica], popularity: Popularity) -> None:
        self._adapter, self._popularity = adapter, popularity
        self._holders = [replica for replica in replicas if replica.slots.holds(adapter)]

    def __call__(self, replica: Replica) -> float:
        adapter, slots, uses = self._adapter, replica.slots, self._popularity.uses
        if slots.holds(adapter):
            return 0.0
        if len(slots.running) >= slots.count:
            return NO_SLOT
        idle, cost = slots.idle(), LOAD
        if len(slots.running) + len(idle) >= slots.count:
            own, lost = uses[adapter] + 1, uses[idle[0]]
            # Rare adapters push out all of a replica's others in turn, so they keep to one replica.
            if own <= lost:
                lost = max(uses[one] for one in (*idle, *slots.running))
            cost += EVICTION * lost / (lost + own)
        excesses = (
            min(holder.slots.running.get(adapter, 0), holder.requests - replica.requests)
            for holder in self._holders
        )
        return cost * (1 - min(max(min(excesses, default=0), 0), SPREADS_AT) / SPREADS_AT)
