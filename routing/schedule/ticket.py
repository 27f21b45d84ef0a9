"""A request as the scheduler sees it, and what the scheduler decides about it."""

from collections.abc import Callable, Sequence
from enum import IntEnum, StrEnum
from math import inf

from msgspec import Struct

from ..balance.policy import Candidate, Policy
from ..balance.replica import Flight, Replica
from ..cache.prompt import Prompt
from ..protocol.peer_messages import Share

LONG_AGO = -1e6  # added to a rank, it puts a request before all others of its priority


class Cause(StrEnum):
    """What a request waits for."""

    PREFILL = "prefill"  # the engines have enough of it for now
    WARM_REPLICA = "warm_replica"  # another would take it, but at a higher cost
    ROOM = "room"  # no replica has a place for it, or cache beside the running requests
    START = "start"  # the model has no replica yet


class Priority(IntEnum):
    """The lower number goes first, as in vLLM."""

    HIGH = -1
    NORMAL = 0
    LOW = 1


class Claim(Struct, kw_only=True, eq=False):
    """What all gateways know of a waiting request. Sizes are in bytes of prompt."""

    priority: int = Priority.NORMAL
    share: Share | None = None  # None: no request of its model has named a tenant or a priority
    rank: float = inf  # a time; within a priority, the earliest goes first
    replica: Replica | None = None  # where it would go, as things last stood
    work: int = 0  # its prefill there
    need: int = 0  # the cache that it takes there
    need_elsewhere: int = 0
    stay: float = inf  # how much more prefill ahead of it it accepts there than elsewhere
    lets_pass: float = inf  # while it does not fit there, the largest need that may overtake it


class Ticket(Claim):
    """One of this gateway's requests. It may come again, once it has left the queue."""

    queue: str  # the same for all requests that compete for the same replicas
    prompt: Prompt
    streamed: bool
    policy: Policy
    since: float
    tenant: str = ""
    weight: float = 1.0  # the tenant's share, among those of its priority
    # What it costs at a replica besides its prompt, in tokens of prefill: loading an adapter, say.
    surcharge: Callable[[Replica], float] | None = None
    is_retry: bool = False  # it has had its turn, so it goes first, even in a full queue
    is_explained: bool = False  # its client is told how every replica was weighed
    # The rest is the scheduler's to write.
    flight: Flight | None = None
    weighed: Sequence[Candidate] = ()
    cause: Cause | None = None  # None: it has not waited
    was_held: bool = False  # for a model that had no replica yet
    queued_at: float = 0.0
    deadline: float = 0.0
    own_rank: float = inf
    delay: float = 0.0  # for its tenant's lead. The two add up to its rank
    claimed_at: float = 0.0  # since when it has named its replica
    is_overdue: bool = False
    blocked_since: float = inf  # since when it has been its turn at a replica with no room for it
    shortlist: Sequence[Replica] = ()  # its cheapest replicas, when it was last weighed
    next_block: int | None = None  # its first that no replica holds


class Reason(StrEnum):
    """All but the first are the names of limits."""

    NO_REPLICA = "no_replica"
    QUEUE_REQUESTS = "queue_requests"
    QUEUE_SECONDS = "queue_seconds"
    START_SECONDS = "start_seconds"


class Refused(Struct, frozen=True):
    ticket: Ticket
    reason: Reason
    retry_after: float = 0.0  # seconds; 0 if nothing is known


class Decisions(Struct):
    """These tickets have left the queue. Each that is granted has its flight."""

    granted: list[Ticket] = []
    refused: list[Refused] = []
