"""How requests have ended and why they missed the cache: in all, and lately over all gateways."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from ..cluster.catalog import Catalog
from .record import FAILURES, Record

_PERIOD_SECONDS, _PERIODS = 10.0, 30
_FEWEST = 3  # Fewer requests than these say nothing about a model or a replica.


class Tally(Struct):
    """Of one model or replica. Each counts requests by their outcome, or tokens by their reason."""

    outcomes: dict[str, int] = {}
    newest: dict[str, int] = {}
    missed_tokens: dict[str, int] = {}


class Traffic:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.requests = defaultdict[tuple[str, str, str], int](int)  # By model, replica, outcome.
        self.missed = defaultdict[tuple[str, str], int](int)  # By model and reason.
        self._earlier = deque([(self.requests.copy(), self.missed.copy())], maxlen=_PERIODS)

    def note(self, record: Record) -> None:
        self.requests[record.model, record.replica, record.outcome] += 1
        if miss := record.miss:
            self.missed[record.model, miss.reason] += miss.tokens

    async def keep_history(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            self._earlier.append((self.requests.copy(), self.missed.copy()))

    def lately(self, *_: object) -> bytes:
        """The last five minutes. `newest` goes back only as far as it must to have a few."""
        tallies = defaultdict[str, Tally](Tally)
        oldest, missed_before = self._earlier[0]
        keys = [
            key for key, count in self.requests.items() if key[0] and count > oldest.get(key, 0)
        ]
        for requests, _missed in reversed(self._earlier):
            since = defaultdict[str, Counter[str]](Counter)
            for key in keys:
                if (count := self.requests[key] - requests.get(key, 0)) > 0:
                    for name in self._names(*key[:2]):
                        since[name][key[2]] += count
            for name, outcomes in since.items():
                tallies[name].outcomes = dict(outcomes)
                if sum(tallies[name].newest.values()) < _FEWEST:
                    tallies[name].newest = dict(outcomes)
        for (model, reason), tokens in self.missed.items():
            if tokens := tokens - missed_before.get((model, reason), 0):
                for name in self._names(model, ""):
                    tallies[name].missed_tokens = _sum(
                        [tallies[name].missed_tokens, {reason: tokens}]
                    )
        return msgspec.json.encode(tallies)

    def _names(self, model: str, replica: str) -> set[str]:
        base = one.base if (one := self._catalog.models.get(model)) else model
        return {f"model:{model}", f"model:{base}", *[f"replica:{replica}"] * bool(replica)}


def summary(answers: Iterable[bytes]) -> dict[str, dict[str, object]]:
    """Of what each gateway's `lately` gave."""
    each = defaultdict[str, list[Tally]](list)
    for answer in answers:
        for name, tally in msgspec.json.decode(answer, type=dict[str, Tally]).items():
            each[name].append(tally)
    return {
        name: {
            "trouble": _trouble(_sum(one.newest for one in tallies)),
            "outcomes": _sum(one.outcomes for one in tallies),
            "missed_tokens": _sum(one.missed_tokens for one in tallies),
        }
        for name, tallies in each.items()
    }


def _trouble(outcomes: dict[str, int]) -> str | None:
    answered, refused = outcomes.get("ok", 0), outcomes.get("engine_refused", 0)
    overloaded = outcomes.get("overloaded", 0)
    if sum(outcomes.get(one, 0) for one in FAILURES) - overloaded > answered:
        return "failing"
    if overloaded > answered:
        return "overloaded"
    return "refusing" if refused >= _FEWEST and not answered else None


def _sum(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))
