"""A model or an adapter, and the replicas that can answer for it."""

import json
import string
from urllib.parse import quote

from ...routing.balance.policy import Policy
from ...routing.balance.replica import Replica
from ...routing.health import State, Use
from ...routing.protocol.prices import Rates
from ..errors import Refusal, unavailable
from ..upstream.endpoint import Endpoint, ModelCard
from ..upstream.kinds import kind_of
from ..upstream.provider import Provider
from . import cards


class Model:
    """What can answer a request: a model or an adapter, by the name that its engines know."""

    def __init__(self, name: str, base: str, card: ModelCard, policy: Policy) -> None:
        self.name = name
        self.raw_name = quote(name, string.punctuation + " ").encode()  # for a header
        self.base = base  # adapters, and an engine's further names, share their base model's queue
        self.card = card
        self.policy = policy
        self.kind = kind_of(card.get("owned_by"))
        self.is_adapter = bool(card.get("parent"))
        self.order = ""  # what an engine must be told to load it. Empty for all that they list
        self.serving: list[Replica] = []
        self.last_resort: list[Replica] = []  # stalled, busy or ejected: better than none
        self.finishing: dict[Replica, float] = {}  # those that drain, and since when
        self.problems: list[str] = []
        self.is_mixed = False  # its replicas are not all of one variant
        self.is_well = False  # some replica is in rotation, or merely busy
        self.is_guarded = False  # as `ModelEntry` says
        self.provider: Provider | None = None  # Of a model that we do not run.
        self.rates: Rates | None = None
        self.holds = False  # while nothing serves it, requests wait
        self.is_expected = False  # so they do, or the next table may yet say so

    @property
    def state(self) -> str:
        return "serving" if self.serving else "asleep" if self.holds else "unavailable"

    @property
    def max_length(self) -> int | None:
        return cards.max_length(self.card)

    def can_take(self, path: str) -> bool:
        return bool(self.serving) and not (self.provider and self.provider.refusal(path))

    def add(self, endpoint: Endpoint) -> None:
        use, replica, self.provider = endpoint.use, endpoint.replica, endpoint.provider
        if use is Use.ANY:
            self.serving.append(replica)
            self.is_well = True
            return
        self.problems.append(f"{endpoint.entry.id} {endpoint.problem}")
        if use is Use.LAST_RESORT:
            self.last_resort.append(replica)
            self.is_well |= endpoint.health.state is State.BUSY
        elif use is Use.FINISHING:
            self.finishing[replica] = endpoint.draining_since

    def unavailable(self) -> Refusal:
        unexplained = "none could be reached" if self.serving else "it has no replica"
        reasons = "; ".join(self.problems[:8]) or unexplained
        message = f"No replica of the model {self.name} can serve now: {reasons}"
        return unavailable("model_unavailable", message)

    def adapter(self, name: str, source: str, folder: str, holds: bool) -> "Model":
        """One that this model's engines load when a request asks them to."""
        own = {"id": name, "root": source, "parent": self.name}
        adapter = Model(name, self.base, self.card | own, self.policy)
        adapter.order = json.dumps([name, source, folder])
        adapter.last_resort = [one for one in self.last_resort if one.slots.count]
        serving = [one for one in self.serving if one.slots.count]
        adapter.serving = serving or adapter.last_resort
        adapter.finishing = {one: at for one, at in self.finishing.items() if one.slots.count}
        adapter.is_mixed, adapter.is_well = self.is_mixed, self.is_well and bool(serving)
        adapter.holds, adapter.is_expected = self.holds or holds, self.is_expected or holds
        adapter.problems, adapter.is_guarded = self.problems, self.is_guarded
        if self.serving and not adapter.serving:
            why = f"no engine of {self.name} was started for adapters. `warmgate status` says why"
            adapter.problems = [why]
        return adapter
