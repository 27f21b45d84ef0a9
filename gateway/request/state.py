"""One request's state. It lives until the request has finished."""

from typing import TYPE_CHECKING

from aiohttp import web
from msgspec import Struct, field

from ...routing.balance.replica import Lease
from ...routing.outcome import History
from ...routing.protocol.peer_messages import Turn
from ...routing.protocol.table import GatewaySettings
from ...routing.protocol.tenants import DEFAULT_TENANT, Tenant
from ..cluster.queues import Ticket
from ..observe.record import Record
from ..routes import Route
from ..server.buffers import Hold
from ..stream.held_error import HeldError
from ..stream.meter import Meter
from ..stream.response_meter import ResponseMeter
from ..stream.resume.resumption import Resumption
from ..stream.writer import Writer
from ..tenants.quotas import Permit
from ..upstream.call import Message
from ..upstream.endpoint import Endpoint
from .diagnostics import Asked

if TYPE_CHECKING:
    from ..observe.tracing import Trace


class Draft(Struct):
    """A response that follows a stored one, or is to be stored."""

    id: str
    previous: str | None
    input: bytes  # its own items, as a JSON list
    seconds: float  # for which it is kept. 0: it is not
    meter: ResponseMeter
    hold: Hold
    earlier: list[str] = []  # the ids of the responses before it


class Request(Record):
    http: web.BaseRequest
    route: Route
    settings: GatewaySettings
    writer: Writer
    hold: Hold
    body: list[bytes] = field(default_factory=list)  # emptied once it can no longer be sent again
    tenant: Tenant = DEFAULT_TENANT
    salt: str = ""  # its tenant's own, or the one of all tenants that share
    permit: Permit | None = None  # of a tenant with limits
    message: Message | None = None  # For the model that is to answer. Its body is `body`.
    ticket: Ticket | None = None
    lease: Lease | None = None
    history: History = History()
    digest: int | None = None  # of its body. It is taken only while some body is suspect.
    is_suspect: bool = False  # an engine has died while it had this body
    original: list[bytes] | None = None  # the body as it came, while a fallback may need it
    resumption: Resumption | None = None
    adapter_digest: bytes | None = None  # of the weights that began its answer
    meter: Meter | None = None  # while tokens are counted
    max_tokens: int = 0
    draft: Draft | None = None
    conversation: str = ""  # The name that its client gives it.
    turn: Turn | None = None
    last_turn: Turn | None = None  # Of its conversation.
    expected_bytes: int = 0  # Of its prompt, in the cache of the replica that prefills it.
    asked: Asked | None = None  # The client wants to be told why it missed the cache.
    trace: "Trace | None" = None
    failed_at: Endpoint | None = None  # the last that failed it
    sent_at: float = 0.0  # to that one
    ran_until: float = 0.0  # When its last call ended, of those that a replica had room for.
    faults: tuple[Endpoint, ...] = ()  # living endpoints that failed it, and are not yet charged
    error: HeldError | None = None  # The client gets it if no replica does better.

    def start_afresh(self) -> None:
        """At another model, whose replicas have done nothing to it."""
        self.history, self.faults, self.replica = History(), (), ""
        self.failed_at = self.error = self.ticket = None

    @property
    def has_only_opening(self) -> bool:
        """The client has had events, but only such as come before the prefill."""
        return self.writer.writes > 0 and not self.first_byte
