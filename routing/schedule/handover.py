"""Where a request is prefilled and where it is answered, among replicas that share their caches.

A long prefill stalls every stream beside it. So streams gather on the first few replicas, the
decoders, and the others prefill for them. No replica has a role: the number of decoders follows
the load, and a decoder also prefills whenever that costs least.

    prefill --first token--> hand over: a decoder pulls the prompt, and answers

Costs are in tokens of prefill. The weights were chosen with `bench/one_cache.py`.
"""

from collections.abc import Sequence
from math import ceil, inf, sqrt

from ..balance.replica import Replica
from ..balance.router import Weighing
from ..balance.shared_cache import WORTHWHILE, SharedCache
from .ticket import Ticket

SMALLEST_PULL = 2048  # In bytes. Less is computed sooner than a peer is asked.
SMALLEST_HANDOVER = 4096
# Decoders are added before their streams take this part of their KV cache or their places. With
# less, every replica becomes one at the peak, and prefills stall all streams again.
FILL = 0.75
LINK_FILL = 0.5  # The same for the time of their links.
# Replicas that are kept for prefill beyond its load, times the root of that load.
RESERVE = 0.8
STALL_PER_STREAM = 0.5
COST_PER_CONTEXT_TOKEN = 0.01
# What each token of an answer loses on a replica that prefills for others.
_STALL_PER_REPLY_TOKEN = 64.0


def decoders(shared: SharedCache[Replica], now: float) -> Sequence[Replica]:
    """All that the prefill can spare, and at least as many as hold the streams well."""
    serving, load = shared.serving, shared.prefill_load.at(now)
    spared = len(serving) - round(load + RESERVE * sqrt(load))
    size = sum([one.stream_bytes for one in serving]) / max(serving[0].cache_bytes, 1)
    places = sum([one.streams for one in serving]) / serving[0].max_requests
    links = shared.pull_load.at(now) / (shared.pull_speed or inf)
    return serving[: max(1, spared, ceil(max(size / FILL, places / FILL, links / LINK_FILL)))]


def plan(ticket: Ticket, weighing: Weighing, now: float) -> None:
    """Adds pulls, hand-overs and their costs to a weighing, where the replicas can gain by them."""
    replicas, prompt = weighing.replicas, ticket.prompt
    shared = replicas[0].shared
    if not (shared and len(shared.sources) > 1 and (ticket.can_pull or ticket.decodes)):
        return
    if not all(one.shared is shared and one.reading.host_tokens for one in replicas):
        return
    speed = sum([one.prefill.speed for one in replicas]) / len(replicas)
    if (gain := shared.gain(speed, now)) < WORTHWHILE or not shared.serving:
        return
    ready = 0
    for one in shared.sources if ticket.can_pull else ():
        # Of equal sources, the one with fewest streams is least busy.
        blocks = one.computed_blocks(prompt)
        if blocks > ready or (blocks == ready and weighing.source and _is_calmer(one, weighing)):
            ready, weighing.source = blocks, one
    answering, per_byte = decoders(shared, now), 1 / replicas[0].scale.bytes_per_token
    may_hand_over = ticket.can_pull and prompt.size >= SMALLEST_HANDOVER
    elsewhere = COST_PER_CONTEXT_TOKEN * min([one.stream_bytes for one in answering]) * per_byte
    if may_hand_over:
        elsewhere += (prompt.size + min([one.pulling_bytes for one in answering])) * per_byte / gain
    else:
        elsewhere += _STALL_PER_REPLY_TOKEN * max(weighing.request.reply_tokens, 64)
    weighing.costs, weighing.own_blocks = [], weighing.cached_blocks.copy()
    for at, (one, candidate) in enumerate(zip(replicas, weighing.candidates, strict=True)):
        fresh = weighing.request.prompt_tokens - candidate.cached_tokens
        pulled = prompt.size_of(ready) - prompt.size_of(weighing.cached_blocks[at])
        cost = candidate.queued_tokens
        if pulled >= SMALLEST_PULL:
            weighing.cached_blocks[at] = ready
            fresh = min(fresh, (prompt.size - prompt.size_of(ready)) * per_byte)
            cost += (pulled + one.pulling_bytes) * per_byte / gain
        cost += fresh * (1 + STALL_PER_STREAM * (one.streams + one.unowned))
        cost += COST_PER_CONTEXT_TOKEN * one.stream_bytes * per_byte
        if ticket.decodes and one not in answering:
            cost += elsewhere
        weighing.costs.append(cost)
    weighing.decoders = answering if may_hand_over and ticket.decodes else replicas


def _is_calmer(one: Replica, weighing: Weighing) -> bool:
    return weighing.source is not None and one.streams < weighing.source.streams


def pick_decoder(
    ticket: Ticket, prefiller: Replica, able: Sequence[Replica], now: float
) -> Replica:
    """`able`: those that have room for it. If no decoder has, it is answered where it is."""
    shared, prompt = prefiller.shared, ticket.prompt
    if not (shared and shared.serving):
        return prefiller
    if (gain := shared.gain(prefiller.prefill.speed, now)) < WORTHWHILE:
        return prefiller

    def cost(one: Replica) -> float:
        pulled = prompt.size - prompt.size_of(one.index.match(prompt))
        waits = one.prefill.backlog(now) + (pulled + one.pulling_bytes * bool(pulled)) / gain
        return COST_PER_CONTEXT_TOKEN * one.stream_bytes + waits

    answering = decoders(shared, now)
    choice = [one for one in able if one in answering and now >= one.failing_until]
    return min(choice, key=cost, default=prefiller)
