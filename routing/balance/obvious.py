"""Spares the weighing of every replica where the default policy's choice is sure beforehand.

That is so for most turns of a conversation: one replica is much warmer than all others, and not
very busy. Each other would have to compute what it lacks, whatever else it costs.
"""

from collections.abc import Sequence
from math import sqrt
from operator import attrgetter

from ..cache.prompt import Prompt
from .prefix_policy import cost_at_warmest
from .replica import Replica
from .router import Router

_speed = attrgetter("prefill.speed")


def obvious_choice(
    router: Router, prompt: Prompt, replicas: Sequence[Replica], matches: list[int], now: float
) -> int | None:
    """The position of the replica that `PREFIX` would choose, or None if it must be asked."""
    if len(matches) == 1:
        return 0
    second, best = sorted(matches)[-2:]
    if second == best or prompt.session or router.is_cut_off:
        return None
    warm, block = replicas[at := matches.index(best)], prompt.hashes[best - 1]
    # In the last two cases a copy elsewhere is not all waste.
    if now < warm.failing_until or warm.index.users(block) > 1 or router.forks.is_common(block):
        return None
    scale, ends = replicas[0].scale, prompt.ends
    per_byte = 1 / scale.bytes_per_token
    cost = cost_at_warmest(
        (ends[-1] - ends[best - 1] * scale.hashes.share) * per_byte,
        warm.owned + warm.unowned,
        warm.prefill.backlog(now) * per_byte if warm.owned else 0.0,
        warm.context_bytes * per_byte,
        scale.reply_bytes * per_byte,
    )
    slowness = sqrt(max(map(_speed, replicas)) / warm.prefill.speed)
    return at if cost * slowness < (ends[-1] - prompt.size_of(second)) * per_byte else None
