"""How Ray hands out one node's cards, and an order of asking under which everything fits.

A reservation cannot name a card. Ray gives whole GPUs the first free cards, and a share the card
where it fits most tightly. So 0.4, 0.4, 0.6, 0.6 strands the last share on two cards, where
0.6, 0.6, 0.4, 0.4 does not.
"""

import functools

from .cluster import WHOLE

FreeShares = tuple[int, ...]  # of each card

_MAX_STATES = 300


def take(cards: FreeShares, amount: int) -> tuple[FreeShares, tuple[int, ...]] | None:
    """The cards after Ray has granted `amount`, and which of them it gave."""
    if amount >= WHOLE:
        given = tuple(i for i, free in enumerate(cards) if free == WHOLE)[: amount // WHOLE]
        if len(given) < amount // WHOLE:
            return None
    else:
        fitting = [(free, i) for i, free in enumerate(cards) if free >= amount]
        if not fitting:
            return None
        given = (min(fitting)[1],)
    each = min(amount, WHOLE)
    return tuple(free - each if i in given else free for i, free in enumerate(cards)), given


@functools.lru_cache(maxsize=50_000)
def order_of_asking(cards: FreeShares, amounts: tuple[int, ...]) -> tuple[int, ...] | None:
    """`amounts` come largest first. That order nearly always works, and is tried first."""
    if sum(amounts) > sum(cards):
        return None
    dead_ends: set[tuple[FreeShares, tuple[int, ...]]] = set()

    def search(free: FreeShares, left: tuple[int, ...]) -> tuple[int, ...] | None:
        if not left:
            return ()
        state = tuple(sorted(free)), left
        if state in dead_ends or len(dead_ends) > _MAX_STATES or left[0] > _largest(free):
            return None
        for position, amount in enumerate(left):
            if position and (amount == left[position - 1] or left[0] >= WHOLE):
                continue
            taken = take(free, amount)
            rest = search(taken[0], left[:position] + left[position + 1 :]) if taken else None
            if rest is not None:
                return (amount, *rest)
        dead_ends.add(state)
        return None

    return search(cards, amounts)


def _largest(cards: FreeShares) -> int:
    return max(cards.count(WHOLE) * WHOLE, *cards) if cards else 0
