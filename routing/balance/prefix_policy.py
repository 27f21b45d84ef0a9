"""The default policy: the replica where a request costs least, itself and the others together.

Costs are in tokens of prefill. The weights were chosen with `bench/simulate.py`, over all of its
workloads at once.
"""

from collections.abc import Sequence
from math import sqrt

from xxhash import xxh3_64_intdigest as hash64

from .policy import Candidate, Request

# A prefill holds up the decoding of every request on the replica.
STALL_PER_REQUEST = 0.04
# Running requests make every step longer, by their number and by their context.
COST_PER_REQUEST = 8.0
# The longer answers are, the more of those steps a request takes part in.
COST_PER_CONTEXT_AND_REPLY_TOKEN = 0.00015
FEWEST_REPLY_TOKENS, MOST_REPLY_TOKENS = 64, 640
# Computing a prefix a second time also fills a second cache, and pushes others' prefixes out.
COPY_PENALTY = 8.0


class PrefixPolicy:
    def choose(self, request: Request, candidates: Sequence[Candidate]) -> Candidate:
        return candidates[cheapest(request, candidates, self.costs(request, candidates))]

    def costs(self, request: Request, candidates: Sequence[Candidate]) -> list[float]:
        best, sharers, most, requests, speeds = 0.0, 0, 0, 0, 0.0
        for c in candidates:
            if c.cached_tokens > best or (c.cached_tokens == best and c.sharers > sharers):
                best, sharers = c.cached_tokens, c.sharers
            if c.requests > most:
                most = c.requests
            requests += c.requests
            speeds += c.tokens_per_second
        usual_speed = speeds / len(candidates)
        waste = _waste(sharers, requests / len(candidates))
        fresh = request.prompt_tokens - best
        # Gateways that cannot hear each other meet at the home replica, which may hold more than
        # we know.
        home, unseen, heard_share = None, 0.0, 1 - request.unheard_share
        if request.unheard_share:
            home = _home(request, candidates)
            unseen = request.unheard_share * (request.prompt_tokens - home.cached_tokens)
        steps = min(max(request.reply_tokens, FEWEST_REPLY_TOKENS), MOST_REPLY_TOKENS)
        per_context_token = COST_PER_CONTEXT_AND_REPLY_TOKEN * steps
        costs, half_of_most = [], (most + 1) / 2
        for c in candidates:
            running = c.requests + 0.0  # Python is quicker where both numbers are floats
            copied = (best - c.cached_tokens) * waste
            prefill = (fresh + copied) * (1.0 + STALL_PER_REQUEST * running)
            load = COST_PER_REQUEST * running + per_context_token * c.context_tokens
            # Measured speeds are noisy, and fall on a busy replica, so only their root counts.
            cost = (c.queued_tokens + prefill + load) * sqrt(usual_speed / c.tokens_per_second)
            # An idle replica pays no penalty: it takes whatever it would finish sooner.
            if running > 0.0 or home:
                penalty = COPY_PENALTY * (copied * heard_share if c is home else copied + unseen)
                # A quiet one is spared part of it, or the first holders would keep all the work.
                if running + 1.0 < half_of_most:
                    penalty *= (running + 1.0) / half_of_most
                cost += penalty
            costs.append(cost)
        return costs


PREFIX = PrefixPolicy()


def cheapest(request: Request, candidates: Sequence[Candidate], costs: list[float]) -> int:
    least = min(costs)
    if costs.count(least) == 1:
        return costs.index(least)
    tied = [c for c, cost in zip(candidates, costs, strict=True) if cost == least]
    return candidates.index(_home(request, tied))


def _waste(sharers: int, usual_requests: float) -> float:
    """How much of a copy is waste. The busier its holder is with that very prefix, the less: the
    copy will be used again."""
    return 1.0 if sharers < 2 else max(0.0, 1 - (sharers - 1) / (2 + usual_requests))


def _home(request: Request, candidates: Sequence[Candidate]) -> Candidate:
    """Rendezvous hashing: what every gateway would pick if it knew nothing."""
    return max(candidates, key=lambda c: hash64(c.id.encode(), request.conversation))
