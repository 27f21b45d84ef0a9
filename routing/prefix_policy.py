"""The default policy: the replica where a request costs least, itself and the others together.

Costs are in tokens of prefill. The weights were chosen with `bench/simulate.py`, over all of its
workloads at once.
"""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest as hash64

from .policy import Candidate, Request

# A prefill holds up the decoding of every request on the replica.
STALL_PER_REQUEST = 0.04
# Running requests make every step longer, by their number and by their context.
COST_PER_REQUEST = 8.0
COST_PER_CONTEXT_TOKEN = 0.01
# Computing a prefix a second time also fills a second cache, and pushes others' prefixes out.
COPY_PENALTY = 8.0
# Measured speeds are noisy, and fall on a busy replica. So they count by their square root.
TRUST_IN_SPEED = 0.5


class PrefixPolicy:
    def choose(self, request: Request, candidates: Sequence[Candidate]) -> Candidate:
        best, sharers, most, requests, speeds = 0.0, 0, 0, 0, 0.0
        for c in candidates:
            if c.cached_tokens > best or (c.cached_tokens == best and c.sharers > sharers):
                best, sharers = c.cached_tokens, c.sharers
            if c.requests > most:
                most = c.requests
            requests += c.requests
            speeds += c.tokens_per_second
        usual_speed = speeds / len(candidates)
        waste = 0.0 if request.common_tokens else _waste(sharers, requests / len(candidates))
        fresh = request.prompt_tokens - best
        # Gateways that cannot hear each other meet at the home replica, which may hold more than
        # we know.
        home, unseen = None, 0.0
        if request.unheard_share:
            home = _home(request, candidates)
            unseen = request.unheard_share * (request.prompt_tokens - home.cached_tokens)
        costs = []
        for c in candidates:
            copied = (best - c.cached_tokens) * waste
            prefill = (fresh + copied) * (1 + STALL_PER_REQUEST * c.requests)
            load = COST_PER_REQUEST * c.requests + COST_PER_CONTEXT_TOKEN * c.context_tokens
            slowness = (usual_speed / c.tokens_per_second) ** TRUST_IN_SPEED
            # A quiet replica is spared the penalty, or the first holders would keep all the work.
            busy = min(1.0, 2 * (c.requests + 1) / (most + 1))
            penalty = COPY_PENALTY * busy * (copied if c is home else copied + unseen)
            costs.append((c.queued_tokens + prefill + load) * slowness + penalty)
        least = min(costs)
        if costs.count(least) == 1:
            return candidates[costs.index(least)]
        return _home(request, [c for c, x in zip(candidates, costs, strict=True) if x == least])


def _waste(sharers: int, usual_requests: float) -> float:
    """How much of a copy is waste. The busier its holder is with that very prefix, the less: the
    copy will be used again."""
    return min(1.0, max(0.0, 1 - (sharers - 1) / (2 + usual_requests)))


def _home(request: Request, candidates: Sequence[Candidate]) -> Candidate:
    """Rendezvous hashing: what every gateway would pick if it knew nothing."""
    return max(candidates, key=lambda c: hash64(c.id.encode(), request.conversation))
