"""What a request brings to the scheduler, and the words for what becomes of it."""

from collections.abc import Callable
from enum import IntEnum, StrEnum

from msgspec import Struct

from ..balance.policy import Policy
from ..balance.replica import Replica
from ..cache.prompt import Prompt


class Priority(IntEnum):
    """The lower number goes first, as in vLLM."""

    HIGH = -1
    NORMAL = 0
    LOW = 1


class Ticket(Struct, frozen=True, eq=False):
    """A request's own facts. They never change, so a retry comes with a new ticket."""

    queue: str  # It is the same for all requests that compete for the same replicas.
    prompt: Prompt
    streamed: bool
    policy: Policy
    since: float
    tenant: str = ""
    weight: float = 1.0
    priority: Priority = Priority.NORMAL
    # What it costs at a replica besides its prompt, such as loading an adapter, in prefill tokens.
    surcharge: Callable[[Replica], float] | None = None
    is_retry: bool = False  # It has had its turn, so it goes first, even in a full queue.
    was_held: bool = False  # It has waited before for its model to start.
    can_pull: bool = False  # A replica may be told where to get its prefix.
    decodes: bool = False  # Its answer takes many steps.


class Cause(StrEnum):
    """What a request waits for."""

    PREFILL = "prefill"  # The engines have enough of it for now.
    WARM_REPLICA = "warm_replica"  # Another would take it, but at a higher cost.
    ROOM = "room"  # No replica has both a place and enough KV cache for it.
    START = "start"  # The model has no replica yet.


class Reason(StrEnum):
    """Why a request is refused. All but the first are the names of limits."""

    NO_REPLICA = "no_replica"
    QUEUE_REQUESTS = "queue_requests"
    QUEUE_SECONDS = "queue_seconds"
    START_SECONDS = "start_seconds"
