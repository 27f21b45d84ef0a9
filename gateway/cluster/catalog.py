"""The endpoints that this gateway knows, their models, and the names that lead to those."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from urllib.parse import quote

from ...routing import outliers
from ...routing.balance.adapter_cost import AdapterCost
from ...routing.balance.policies import PolicyError, load_policy
from ...routing.balance.policy import Policy
from ...routing.balance.replica import TokenScale
from ...routing.balance.router import Router
from ...routing.cache.prompt import Prompt
from ...routing.health import PeerSawStall, State, Use
from ...routing.protocol.peer_messages import Stalled
from ...routing.protocol.prices import Rates, rates_of
from ...routing.protocol.table import HostedModel, ModelEntry, ReplicaEntry, RouteEntry, Table
from ...routing.protocol.tenants import Tenant
from .. import clock
from ..errors import Refusal, unavailable
from ..upstream.endpoint import Endpoint, ModelCard
from ..upstream.provider import Provider
from . import cards
from .model import Model
from .outbox import Outbox
from .shared_caches import Groups, regroup

# How long the controller may take to see a death, and to say whether requests are to wait.
TABLE_SECONDS = 5.0
_NAMES_IN_AN_ERROR = 50

log = logging.getLogger(__name__)


class Catalog:
    def __init__(
        self,
        router: Router,
        outbox: Outbox,
        key_for: Callable[[ReplicaEntry], str | None],
        on_change: Callable[[], None],
    ) -> None:
        self.endpoints: dict[str, Endpoint] = {}  # by URL
        self.models: dict[str, Model] = {}
        self.aliases: dict[str, str] = {}
        self.routes: dict[str, RouteEntry] = {}
        self.shared_caches: Groups = {}
        self.unanswered: deque[list[int]] = deque(maxlen=32)  # prompts, by their last hash
        self._router, self._outbox, self._key_for = router, outbox, key_for
        self._on_change = on_change
        self.table, self.has_table = Table(), False
        self.changed = asyncio.Event()
        self._policies: dict[tuple[str, str], Policy] = {}
        self._scales: dict[str, TokenScale] = {}
        self._subfolders: dict[tuple[str, str], list[str]] = {}  # by model and folder
        self._last_cards: dict[tuple[str, str, int | None], ModelCard] = {}
        self._rates: dict[str, Rates] = {}
        self._hosted: dict[str, HostedModel] = {}  # By name and by alias.
        self._created = int(time.time())

    @property
    def ready(self) -> bool:
        return any(model.serving or model.holds for model in self.models.values())

    @property
    def warnings(self) -> list[str]:
        providers = (one.provider for one in self.endpoints.values() if one.provider)
        return [one.problem for one in providers if one.problem]

    def apply(self, table: Table) -> None:
        self.table, self.has_table = table, True
        named: list[ModelEntry | HostedModel] = [*table.models, *table.hosted]
        self.aliases = {alias: entry.name for entry in named for alias in entry.aliases}
        self.routes = {route.name: route for route in table.routes}
        self._rates = {name: rates_of(price) for name, price in table.prices.items()}
        # Several models may be at one provider.
        hosted = {f"{one.url}#{quote(one.name)}": one for one in table.hosted}
        self._hosted = {name: one for one in table.hosted for name in (one.name, *one.aliases)}
        wanted = {entry.url: entry for entry in table.replicas}
        wanted |= {
            url: ReplicaEntry(one.name, url, one.max_requests) for url, one in hosted.items()
        }
        for url, endpoint in list(self.endpoints.items()):
            # An address that has passed to another name must not get the earlier one's key.
            entry, before = wanted.get(url), endpoint.provider and endpoint.provider.model
            is_same = entry and (entry.id, entry.host) == (endpoint.entry.id, endpoint.entry.host)
            if not is_same or before != hosted.get(url):
                del self.endpoints[url], self._router.replicas[url]
                endpoint.is_listed = False
        for url, entry in wanted.items():
            if url not in self.endpoints:
                provider = Provider(hosted[url]) if url in hosted else None
                key = provider.model.key if provider else self._key_for(entry)
                self.endpoints[url] = Endpoint(entry, key, self._on_health, provider)
                self._router.replicas[url] = self.endpoints[url].replica
            self.endpoints[url].follow(entry)
        self._rebuild()

    def set_subfolders(self, subfolders: dict[tuple[str, str], list[str]]) -> None:
        if subfolders != self._subfolders:
            self._subfolders = subfolders
            self._rebuild()

    def adapter_cost(self, model: Model, adapter: int) -> AdapterCost:
        return AdapterCost(adapter, model.serving, self._router.adapters)

    def _on_health(self, endpoint: Endpoint, to_peers: Stalled | None) -> None:
        if endpoint.is_listed:
            if to_peers and self._outbox.is_linked:
                self._outbox.add(to_peers)
            if _may_be_replaced(endpoint):
                clock.Timer(TABLE_SECONDS + 0.1, self._rebuild)
            self._rebuild()

    def note_fault(self, endpoint: Endpoint) -> None:
        """It has failed a request that another replica then answered."""
        others = [one.reputation for one in self._beside(endpoint)]
        endpoint.rate(outliers.faulted(endpoint.reputation, others, clock.awake()))

    def note_unproven_fault(self, endpoint: Endpoint, prompt: Prompt) -> None:
        """It has failed a stream that no other replica can be asked to finish. Only the rates can
        tell whose fault that is, so a prompt counts once, and at most half are ejected."""
        replicas = sum(one.base == endpoint.base for one in self.endpoints.values())
        is_new = prompt.hashes[-1:] not in self.unanswered
        if is_new and 2 * len(self._beside(endpoint)) >= replicas:
            self.unanswered.append(prompt.hashes[-1:])
            self.note_fault(endpoint)

    def hear(self, message: Stalled) -> None:
        if not (endpoint := self.endpoints.get(message.replica)):
            return
        if not message.ejected:
            endpoint.tell(PeerSawStall())
        elif self._beside(endpoint) and not endpoint.reputation.ejected:
            ejected = outliers.ejected(endpoint.reputation, message.ejected[:80], clock.awake())
            endpoint.rate(ejected, is_hearsay=True)

    def _beside(self, endpoint: Endpoint) -> list[Endpoint]:
        """Its model's other replicas that are in rotation."""
        same = (one for one in self.endpoints.values() if one.base == endpoint.base)
        return [one for one in same if one is not endpoint and one.use is Use.ANY]

    def may_fall_together(self, one: Endpoint, other: Endpoint) -> bool:
        """When a raylet dies, its engines end one after the other, and the rest serve on."""
        hosts = {each.host for each in self.endpoints.values() if each.base == one.base}
        return bool(one.entry.model) and one.host == other.host and hosts != {one.host}

    def has(self, name: str | None) -> bool:
        return name in self.models or name in self.routes or name in self.aliases

    def model(self, name: str) -> Model:
        """By its own name or an alias. A route may name one that no upstream has listed yet."""
        if model := self.models.get(self.aliases.get(name, name)):
            return model
        model = self._model({"id": name}, name)
        model.problems.append("no upstream has listed it")
        return model

    def latest(self, model: Model) -> Model:
        """A `Model` is a snapshot, and is made anew at every change."""
        found = self.models.get(model.name)
        return found if found and found.base == model.base else model

    def can_take_over(self, fallbacks: tuple[str, ...], *, well: bool) -> bool:
        """Whether one of them serves now. `well`: and not only as a last resort."""
        models = filter(None, map(self.models.get, fallbacks))
        return any(model.is_well if well else model.serving for model in models)

    def names(self, tenant: Tenant) -> list[str]:
        """In the file's order, since clients take the first for their default."""
        in_file = [entry.name for entry in self.table.models]
        every = dict.fromkeys([*in_file, *self.models, *self.aliases, *self.routes])
        return [name for name in every if self._may_ask_for(tenant, name)]

    def may_send(self, tenant: Tenant, name: str) -> bool:
        """With tenants, a prompt leaves the cluster only for one that names that model."""
        hosted = self._hosted.get(name)
        return not (hosted and self.table.tenants) or tenant.names((hosted.name, *hosted.aliases))

    def _may_ask_for(self, tenant: Tenant, name: str) -> bool:
        if not (self._hosted and tenant.may_use(name)):
            return tenant.may_use(name)
        route = self.routes.get(name)
        targets = (*route.sides, *route.fallback) if route else (name,)
        return any(self.may_send(tenant, one) for one in targets)

    def card(self, name: str) -> ModelCard:
        if not (route := self.routes.get(name)):
            return {**self.model(name).card, "id": name}
        sides = [self.model(one).card for one in route.sides]
        fallbacks = [self.model(one).card for one in route.fallback]
        return cards.for_route(name, sides, fallbacks, self._created)

    def find(self, name: str | None, tenant: Tenant) -> str:
        """The name itself, or the only model's for a request that gives none.

        To a tenant, a name that it may not use is just like one that does not exist.
        """
        if name is not None and self.has(name) and self._may_ask_for(tenant, name):
            return name
        if not self.models:
            problems = [f"{e.entry.id} {e.problem}" for e in self.endpoints.values()]
            reasons = "; ".join(problems[:8]) or "the gateway knows no replica yet"
            message = f"No model can be served now: {reasons}"
            raise unavailable("model_unavailable", message)
        names = self.names(tenant)
        known = ", ".join(names[:_NAMES_IN_AN_ERROR]) or "none for this key"
        known += " and more, which /v1/models lists" * (len(names) > _NAMES_IN_AN_ERROR)
        if name is not None:
            message = f"The model `{name[:200]}` does not exist. The models here are: {known}."
            raise Refusal(404, "model_not_found", message, param="model")
        bases = {self.models[name].base for name in names if name in self.models}
        if len(bases) != 1 or bases.isdisjoint(names):
            raise Refusal(400, "model_required", f"Set `model` to one of: {known}.", param="model")
        return bases.pop()

    def _rebuild(self) -> None:
        models: dict[str, Model] = {}
        for endpoint in self.endpoints.values():
            if not endpoint.cards:
                continue
            base = next((c for c in endpoint.cards if not c.get("parent")), endpoint.cards[0])["id"]
            endpoint.base = base
            if isinstance(longest := endpoint.cards[0].get("max_model_len"), int):
                endpoint.replica.longest_prompt = longest
            endpoint.replica.scale = self._scales.setdefault(base, TokenScale())
            endpoint.replica.weights = endpoint.entry.weights or str(endpoint.cards[0].get("root"))
            endpoint.replica.variant = (
                endpoint.replica.weights,
                endpoint.entry.version,
                str(longest),
            )
            for card in endpoint.cards:
                if card["id"] in self._hosted and not endpoint.provider:
                    continue  # The file's meaning of a name holds.
                if card["id"] not in models:
                    models[card["id"]] = self._model(card, base)
                models[card["id"]].add(endpoint)
        self.shared_caches = regroup(self.shared_caches, self.endpoints.values())
        for model in models.values():
            model.serving = model.serving or model.last_resort
            model.is_mixed = len({replica.variant for replica in model.serving}) > 1
        self._last_cards = {
            _card_key(entry): models[entry.name].card if entry.name in models else self._card(entry)
            for entry in self.table.models
        }
        arriving = {e.entry.model for e in self.endpoints.values() if e.health.state is State.NEW}
        dying = {e.entry.model for e in self.endpoints.values() if _may_be_replaced(e)}
        for entry in self.table.models:
            for name in (entry.name, *entry.adapters):
                if name not in models:
                    adapter: ModelCard = {"id": name, "parent": entry.name}
                    card = self._card(entry) if name == entry.name else adapter
                    models[name] = self._model(card, entry.name)
                models[name].is_guarded = entry.is_guarded
                models[name].holds = entry.hold or entry.name in arriving
                models[name].is_expected = models[name].holds or entry.name in dying
                if entry.reason:
                    models[name].problems.append(entry.reason)
        for endpoint in self.endpoints.values():
            if not endpoint.cards and (owner := models.get(endpoint.entry.model or "")):
                owner.problems.append(f"{endpoint.entry.id} {endpoint.problem}")
        for model in models.values():
            if model.is_adapter and not model.max_length and model.base in models:
                model.card["max_model_len"] = models[model.base].max_length
        self.models = models
        self._add_live_adapters()
        for model in self.models.values():
            model.rates = self._rates.get(model.name) or self._rates.get(model.base)
        self._mark_left_out()
        self.changed.set()
        self._on_change()

    def _add_live_adapters(self) -> None:
        """A subfolder comes last, so that it never takes another's name."""
        live = [(self.models[entry.name], entry.live) for entry in self.table.models if entry.live]
        for base, own in live:
            for name, source in own.sources.items():
                self.models[name] = base.adapter(name, source, "", own.hold)
        for base, own in live:
            for name in self._subfolders.get((base.name, own.folder), ()):
                if name not in self.models and name not in self.aliases:
                    source = f"{own.folder}/{name}"
                    self.models[name] = base.adapter(name, source, own.folder, own.hold)

    def _mark_left_out(self) -> None:
        serving = {replica for model in self.models.values() for replica in model.serving}
        spared = {name for route in self.table.routes if route.fallback for name in route.sides}
        for model in map(self.model, spared):
            if not model.is_well:  # its requests go to a fallback
                serving.difference_update(model.serving)
        for endpoint in self.endpoints.values():
            endpoint.is_left_out = endpoint.replica not in serving

    def _card(self, entry: ModelEntry) -> ModelCard:
        """What its last engine said, or else what the controller expects."""
        root = entry.source or entry.name
        expected = {"id": entry.name, "root": root, "max_model_len": entry.max_length}
        return self._last_cards.get(_card_key(entry), expected)

    def _model(self, card: ModelCard, base: str) -> Model:
        return Model(card["id"], base, cards.completed(card, self._created), self._policy(base))

    def _policy(self, base: str) -> Policy:
        own = next((entry.policy for entry in self.table.models if entry.name == base), None)
        key = base, own or self.table.routing.policy
        if key not in self._policies:
            try:
                self._policies[key] = load_policy(key[1])
            except PolicyError as error:
                log.error("%s is routed by `prefix` instead: %s", base, error)
                self._policies[key] = load_policy("prefix")
        return self._policies[key]


def _card_key(entry: ModelEntry) -> tuple[str, str, int | None]:
    return entry.name, entry.source, entry.max_length


def _may_be_replaced(endpoint: Endpoint) -> bool:
    is_fresh = clock.awake() - endpoint.health.down_at < TABLE_SECONDS
    return bool(endpoint.entry.model) and endpoint.health.state is State.DOWN and is_fresh
