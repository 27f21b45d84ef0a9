"""The default policy: the replica where a request costs least, in time."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest as hash64

from .policy import Candidate, Request


def home(request: Request, candidates: Sequence[Candidate]) -> Candidate:
    """Rendezvous hashing: what every gateway would pick if it knew nothing."""
    return max(candidates, key=lambda c: hash64(c.id.encode(), request.conversation))


class PrefixPolicy:
    def choose(self, request: Request, candidates: Sequence[Candidate]) -> Candidate:
        best = max(c.cached_tokens for c in candidates)
        most = max(c.requests for c in candidates)
        costs = [
            c.queued_tokens
            + 0.01 * c.context_tokens
            + 8 * c.requests
            + (best - c.cached_tokens) * (1 + 8 * min(1, 2 * (c.requests + 1) / (most + 1)))
            for c in candidates
        ]
        least = min(costs)
        return home(
            request, [c for c, cost in zip(candidates, costs, strict=True) if cost == least]
        )
