"""What the controller tells gateways, and what they report back.

Readers ignore fields that they do not know, so a new field needs no new protocol name.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from .prices import Price
from .tenants import OidcSettings, Tenant

CONTROL_PROTOCOL = "warmgate.control.v2"
CONTROL_PATH = "/gateway"
DEFAULT_CONTROL_PORT = 8001
DEFAULT_MAX_REQUESTS = 256
MIB = 2**20

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Standing = Literal["new", "serving", "suspect", "draining"]  # of a replica, with one gateway
Port = Annotated[int, Meta(ge=1, le=65535)]


class Limits(Struct, frozen=True):
    body_bytes: Count = 64 * MIB
    header_bytes: Annotated[int, Meta(ge=1024, le=16 * MIB)] = 64 * 1024
    nesting: Annotated[int, Meta(ge=4, le=500)] = 128
    send_seconds: Seconds = 60.0
    read_seconds: Seconds = 300.0
    buffered_bytes: Count = 1024 * MIB
    queue_requests: Annotated[int, Meta(ge=0)] = 1024
    queue_seconds: Seconds = 60.0
    start_seconds: Seconds = 600.0
    drain_seconds: Seconds = 120.0
    unready_seconds: Annotated[float, Meta(ge=0, le=86400)] = 3.0


class TlsFiles(Struct, frozen=True):
    cert: Annotated[str, Meta(min_length=1)]
    key: Annotated[str, Meta(min_length=1)]


class GatewaySettings(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 8000
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    media_hosts: tuple[str, ...] = ()
    access_log: str | None = None
    resume: bool = True
    limits: Limits = field(default_factory=Limits)
    tls: TlsFiles | None = None


class RoutingSettings(Struct, frozen=True):
    policy: str = "prefix"


class ResponseSettings(Struct, frozen=True):
    keep_days: Annotated[float, Meta(gt=0, le=3650)]


class ReplicaEntry(Struct, frozen=True):
    id: str
    url: str
    max_requests: int = DEFAULT_MAX_REQUESTS
    host: str | None = None  # the DNS name behind `url`, for the Host header and for TLS
    model: str = ""
    weights: str = ""  # a stream goes on only where this is the same
    draining: bool = False  # it finishes its requests, and gets no new one
    version: str = ""  # differs where the model's settings do
    group: str = ""  # the replica of which it is a data-parallel rank. Its ranks fail together
    adapter_slots: int = 0  # none: its engine loads no adapters while it runs
    cache_port: int = 0  # At which the other replicas of its model can pull its cache.


class LiveAdapters(Struct, frozen=True):
    """Those that engines load when a request needs them."""

    sources: dict[str, str] = {}  # by name: an absolute path, or a name on the model hub
    folder: str = ""
    hold: bool = False  # the model is being rolled to engines that can load them


class ModelEntry(Struct, frozen=True):
    name: str
    reason: str = ""  # why no replica serves it
    policy: str | None = None
    hold: bool = False  # while no replica serves it, requests wait: it is asleep or being rolled
    adapters: tuple[str, ...] = ()  # those that its engines load as they start
    aliases: tuple[str, ...] = ()
    source: str = ""  # this and its context's length are for while no engine can tell
    max_length: int | None = None
    live: LiveAdapters | None = None
    is_guarded: bool = False  # its engines take a salt on any route, and fetch no inner address


class HostedModel(Struct, frozen=True):
    """It runs on a server that is not ours."""

    name: str
    url: str
    source: str  # That server's name for it.
    key: str = ""
    aliases: tuple[str, ...] = ()
    max_requests: int = DEFAULT_MAX_REQUESTS


class RouteEntry(Struct, frozen=True):
    """A name that leads to other names, as the file has it."""

    name: str
    to: Annotated[str, Meta(min_length=1)] | dict[str, float]
    fallback: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    fallback_after_seconds: Annotated[float, Meta(ge=0, le=86400)] | None = None

    @property
    def weights(self) -> dict[str, float]:
        return {self.to: 1.0} if isinstance(self.to, str) else self.to

    @property
    def sides(self) -> list[str]:
        return [name for name, weight in self.weights.items() if weight > 0]


class Table(Struct, frozen=True):
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    models: tuple[ModelEntry, ...] = ()
    replicas: tuple[ReplicaEntry, ...] = ()
    peers: tuple[str, ...] = ()
    routes: tuple[RouteEntry, ...] = ()
    tenants: tuple[Tenant, ...] = ()
    store: str | None = None  # a URL, which may hold a password
    responses: ResponseSettings | None = None
    file: str = ""  # its absolute path, which tells the clusters of one machine apart
    file_note: str = ""  # why that file, as it now stands, is not in force
    hosted: tuple[HostedModel, ...] = ()
    prices: dict[str, Price] = {}
    oidc: OidcSettings | None = None


class Figures(Struct, frozen=True):
    """One replica's load now, and what its engine has counted in the last half minute."""

    requests: int = 0  # from all gateways
    requests_per_second: float = 0.0
    prompt_tokens_per_second: float = 0.0
    hit_rate: float | None = None
    first_token_seconds: float | None = None


class ReplicaReport(Struct, frozen=True):
    state: Standing
    own: int  # this gateway's requests
    figures: Figures
    ejected: str = ""  # why it is out of rotation as an outlier
    outlier_seconds: float = 0.0  # since its first ejection with no lasting recovery


class Waits(Struct, frozen=True):
    """The requests in a model's queue now."""

    causes: dict[str, int] = {}  # how many wait for what
    longest_seconds: float = 0.0


class ModelReport(Struct, frozen=True):
    queued: int
    arrivals: int  # a total, which shows requests too short to be seen running
    waits: Waits = field(default_factory=Waits)


class GatewayReport(Struct, frozen=True):
    host: str
    port: int
    pid: int
    ready: bool
    peers: int = 0
    replicas: dict[str, ReplicaReport] = {}  # by URL
    models: dict[str, ModelReport] = {}
    warnings: tuple[str, ...] = ()
    adapter_problems: dict[str, str] = {}  # by adapter
