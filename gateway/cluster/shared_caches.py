"""Groups the replicas that may pull from each other: those of one model that run alike."""

from collections.abc import Iterable

from ...routing.balance.replica import Replica
from ...routing.balance.shared_cache import SharedCache
from ...routing.health import Use
from ..upstream.endpoint import Endpoint

Groups = dict[tuple[str, object], SharedCache[Replica]]  # By base model and variant.


def regroup(before: Groups, endpoints: Iterable[Endpoint]) -> Groups:
    """A group that stays keeps what it has measured."""
    groups: Groups = {}
    having = [one for one in endpoints if one.entry.cache_port and one.cards]
    for endpoint in sorted(having, key=lambda one: one.entry.url):
        replica = endpoint.replica
        if (key := (endpoint.base, replica.variant)) not in groups:
            groups[key] = before.get(key) or SharedCache()
            groups[key].sources, groups[key].serving = [], []
        replica.shared = shared = groups[key]
        # A pull from one that is frozen would wait out vLLM's timeout.
        if not endpoint.health.problem:
            shared.sources.append(replica)
        if endpoint.use is Use.ANY:
            shared.serving.append(replica)
    return groups
