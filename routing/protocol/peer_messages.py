"""What gateways tell each other: keyed hashes, counts, ids and names, never a prompt's text.

A batch is a MessagePack list of these. A message may gain fields at its end; any other change
needs a new protocol name.
"""

from enum import IntEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..cache.prompt import MAX_BLOCKS

PEER_PROTOCOL = "warmgate.peer.v2"
BATCH_SECONDS = 0.004  # between two batches of a busy gateway
# While no request waits for it, the news that one has ended may wait so long for other news.
ENDED_SECONDS = 0.1
_BURST = 4  # batches that may follow the first at once, after a quiet spell

Size = Annotated[int, Meta(ge=0)]
Hashes = Annotated[list[int], Meta(max_length=MAX_BLOCKS)]
Sizes = Annotated[list[Size], Meta(max_length=MAX_BLOCKS)]


class Reading(Struct, frozen=True, array_like=True):
    """What an engine's metrics said. Peers share these, so that an engine is asked seldom."""

    cache_tokens: int = 0  # 0: not reported
    caches_prefixes: bool = True
    started: float = 0.0  # changes when the engine restarts; 0: not reported
    prompt_tokens: float = 0.0  # a total, so it falls when the engine restarts
    unowned: int = 0  # requests at the engine that no gateway accounts for
    progress: float | None = None  # changes with every step of the engine; None: not reported
    cache_queries: float = 0.0  # this and the next three are totals
    cache_hits: float = 0.0
    first_tokens: float = 0.0
    first_token_seconds: float = 0.0
    engines: int = 1  # behind this one address, with data parallelism
    running: int = 0
    waiting: int = 0  # in the engine's own queue
    host_tokens: int = 0  # The size of its cache in host memory.


class Flow(Struct, frozen=True, array_like=True, cache_hash=True):
    """The requests of one tenant, at one priority, for one model's replicas."""

    queue: str
    tenant: str
    priority: Annotated[int, Meta(ge=-1, le=1)]
    weight: Annotated[float, Meta(gt=0)]


class Stage(IntEnum):
    """Which part of a request a call is."""

    WHOLE = 0
    PREFILL = 1  # It is asked for one token, and another call then answers.
    DECODE = 2


class _Message(Struct, array_like=True, gc=False):
    pass


class Began(_Message, tag=0):
    number: int
    replica: str
    hashes: Hashes
    ends: Sizes
    cached: Size
    streamed: bool
    flow: Flow | None = None
    adapter: int = 0
    session: Annotated[int, Meta(ge=0)] = 0
    pulled: Size = 0  # The last so many of the cached blocks come from another replica.
    stage: Stage = Stage.WHOLE

    def __post_init__(self) -> None:
        if not self.pulled <= self.cached <= len(self.hashes) == len(self.ends):
            raise ValueError("hashes, ends and cached do not agree")


class FirstToken(_Message, tag=1):
    number: int


class Ended(_Message, tag=2):
    number: int
    reply_bytes: Size
    found_bytes: Size | None = None  # of the prompt, in the cache, if the engine has said


class WaitingRequest(_Message):
    """A queue's `Entry`. Gateways' clocks differ, so each time is in seconds from the sending."""

    replica: str
    rank: float
    work: Size
    need: Size
    need_elsewhere: Size
    stay: float
    lets_pass: float
    flow: Flow | None = None
    delay: float = 0.0  # The part of its rank that is its tenant's lead.


class QueueState(_Message, tag=3):
    """What waits at the sender for one model. It replaces the sender's last such message."""

    queue: str
    first: Annotated[list[WaitingRequest], Meta(max_length=1024)]
    requests: Size  # This and `need` count the whole queue.
    need: Size
    pushed: float
    newest_sent: float


class Read(_Message, tag=4):
    replica: str
    reading: Reading


class WantSnapshot(_Message, tag=5):
    pass


class Cached(_Message, tag=6):
    """A slice of a snapshot, the newest block first."""

    replica: str
    hashes: Hashes
    sizes: Sizes


class Stalled(_Message, tag=7):
    replica: str
    ejected: str = ""  # why, if it is an outlier and not stalled


class Crashed(_Message, tag=8):
    """A replica failed while it had this body. A weight of 0: the body has since been answered."""

    digest: int
    replica: str
    weight: Size
    seconds_ago: float


class Spent(_Message, tag=9):
    """What a tenant with limits has used at the sender, since the sender's last such message."""

    tenant: str
    requests: Annotated[float, Meta(ge=0, le=1e18)]
    tokens: Annotated[float, Meta(ge=-1e18, le=1e18)]
    today: Size  # the tokens of requests that have ended
    day: Size  # since 1970, in UTC
    running: Size  # all that it has at the sender now
    reserved: Size = 0  # The tokens that those are expected to take.
    is_total: bool = False  # instead, all that the sender knows it to have used anywhere
    cost: Annotated[float, Meta(ge=0)] = 0.0  # In the month of `day`, as `today` is in the day.
    reserved_cost: float = 0.0


class LeftUsage(_Message, tag=10):
    """The sender stops while the store is away."""

    day: bytes


class Turn(_Message, tag=11):
    """The outline of a prompt, with which the next of its conversation is compared."""

    tenant: str
    keys: tuple[int, ...]  # Of its conversation, the most exact one first.
    model: str
    marks: bytes
    size: Size


class Topic(IntEnum):
    RECORD = 0  # Of the request whose id is the key.
    SLOWEST = 1
    TURN = 2  # Of the answer whose id is the key.
    TRAFFIC = 3


class Question(_Message, tag=12):
    """It asks for what only the gateway that served a request knows."""

    number: int
    topic: Topic
    tenant: str | None  # None stands for all.
    key: str


class Answer(_Message, tag=13):
    number: int
    body: bytes


PeerMessage = (
    Began
    | FirstToken
    | Ended
    | QueueState
    | Read
    | WantSnapshot
    | Cached
    | Stalled
    | Crashed
    | Spent
    | LeftUsage
    | Turn
    | Question
    | Answer
)

encode_batch = msgspec.msgpack.Encoder().encode
decode_batch = msgspec.msgpack.Decoder(list[PeerMessage]).decode


def next_batch_due(due: float, now: float) -> float:
    """After one that was `due` has been sent. Until peers hear of a request, they may fill the same
    place, so news waits only where there is much of it."""
    return max(min(due, now), now - _BURST * BATCH_SECONDS) + BATCH_SECONDS
