"""Which replica of a model to replace, because gateways keep ejecting it."""

import math
from collections.abc import Mapping

from msgspec import Struct

# One that recovers within a minute has passed a gateway's trial by then.
REPLACE_SECONDS = 120.0
_FORGET_SECONDS = 3600.0
_LEAST_TRIES = 3


class Outlier(Struct, frozen=True):
    seconds: float  # since its first ejection
    is_ejected: bool  # or else it is on trial


class Replacements:
    """One at a time. If outliers keep coming, new engines are not the cure, and it stops."""

    def __init__(self) -> None:
        self.chosen: str | None = None
        self.has_given_up = False
        self._tries = 0
        self._seen_at = -math.inf

    def observe(self, outliers: Mapping[str, Outlier], serving: int, now: float) -> None:
        """`outliers`: those of the `serving` replicas that are, by any key."""
        if now - self._seen_at > _FORGET_SECONDS:
            self._tries = 0
        if outliers:
            self._seen_at = now
        if self.chosen not in outliers:
            self.chosen = None
        self.has_given_up = self._tries >= max(_LEAST_TRIES, serving // 2)
        due = [key for key, o in outliers.items() if o.is_ejected and o.seconds >= REPLACE_SECONDS]
        if due and not (self.chosen or self.has_given_up) and len(outliers) < serving:
            self.chosen = max(due, key=lambda key: outliers[key].seconds)
            self._tries += 1
