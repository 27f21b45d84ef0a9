"""One row of usage: its sums, and the list that a store holds for it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

# A cost is stored as two numbers, since Lua's are exact only up to 2**53.
_LOW_COST = 10**9
COUNTS = (
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "estimated_requests",
    "audio_seconds",
    "priced_requests",
    "cost_high",
    "cost_low",
)


class Usage(Struct, array_like=True, gc=False):
    """Of one tenant, key and model."""

    tenant: str
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    estimated_requests: int = 0
    audio_seconds: int = 0
    priced_requests: int = 0
    cost: int = 0  # In units of 10**-12, which makes every sum exact.
    key: str = ""

    @property
    def names(self) -> tuple[str, str, str]:
        return self.tenant, self.model, self.key

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, other: "Usage") -> None:
        self.requests += other.requests
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.completion_tokens += other.completion_tokens
        self.estimated_requests += other.estimated_requests
        self.audio_seconds += other.audio_seconds
        self.priced_requests += other.priced_requests
        self.cost += other.cost


def stored_counts(one: Usage) -> list[int]:
    """In the order of COUNTS."""
    return [*(getattr(one, name) for name in COUNTS[:-2]), *divmod(one.cost, _LOW_COST)]


def from_stored(names: Sequence[str], counts: Sequence[Any]) -> Usage:
    """What a release did not know is missing at the end. What a later one adds is passed over."""
    tenant, model, key, *_ = *names, ""
    *plain, high, low = (*counts, 0, 0, 0, 0)[: len(COUNTS)]
    return msgspec.convert([tenant, model, *plain, high * _LOW_COST + low, key], Usage)


def summed(rows: Iterable[Usage], by: Callable[[Usage], Hashable]) -> list[Usage]:
    sums: dict[Hashable, Usage] = {}
    for row in rows:
        if total := sums.get(name := by(row)):
            total.add(row)
        else:
            sums[name] = replace(row)
    return list(sums.values())
