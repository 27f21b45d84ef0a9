"""Spares the weighing of every replica where the default policy's choice is sure beforehand.

That is so for most turns of a conversation: one replica is much warmer than all others, and not
very busy. Each other would have to compute what it lacks, whatever else it costs.
"""

from collections.abc import Sequence
from math import sqrt

from ..cache.prompt import Prompt
from .prefix_policy import PREFIX
from .replica import Replica
from .router import Router, Weighing


def weigh_contenders(
    router: Router, prompt: Prompt, replicas: Sequence[Replica], now: float
) -> Weighing:
    """All replicas, or only one. Either way, `PREFIX` chooses the same."""
    matches = [replica.index.match(prompt) for replica in replicas]
    *others, best = sorted(matches)
    warm = replicas[matches.index(best)]
    if others and others[-1] < best and not prompt.session and now >= warm.failing_until:
        alone = router.weigh(prompt, [warm], now, [best])
        request, [candidate] = alone.request, alone.candidates
        # In these cases a copy elsewhere is not all waste, or the cache may not be as we think.
        if not (request.common_tokens or request.unheard_share or candidate.sharers > 1):
            fastest = max([replica.prefill.speed for replica in replicas]) / warm.prefill.speed
            matched = prompt.size_of(others[-1]) / (prompt.size or 1)
            cost = PREFIX.costs(request, alone.candidates)[0]
            if cost * sqrt(fastest) < request.prompt_tokens * (1 - matched):
                return alone
    return router.weigh(prompt, replicas, now, matches)
