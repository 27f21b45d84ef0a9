"""A replica's health as one gateway sees it: a state, and the events that change it.

    NEW --Passed--> UP <---progress--- STALLED   it has work, and nothing moves
                    |<---any answer--- BUSY      silent, but it may take one request at a time
                    |<---any answer--- SILENT    not a byte has come back
                    `<-----Passed----- DOWN      from any state, by Failed

UP is in rotation, and STALLED and BUSY are while no other is. Progress is the whole engine's,
whatever its /health says: any of its counters, any stream and any answer will do.

A replica that says it is full stays UP. It is held to the requests that it has, and then that
limit doubles for as long as it does not say so again.
"""

import math
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

STALL_SECONDS = 7.0
SILENCE_SECONDS = 9.0
BUSY_SECONDS = 600.0  # OpenAI's SDK waits no longer
# Its requests move elsewhere: first streams that flowed, then those that may be in a long prefill.
MOVE_BEGUN_SECONDS = 20.0
MOVE_WAITING_SECONDS = 45.0
# Those that cannot move fail. By then a controller has replaced it, if there is one.
GIVE_UP_SECONDS = 180.0
GIVE_UP_SILENT_SECONDS = 30.0
FULL_SECONDS = 0.25, 4.0  # the shortest and the longest
_NO_LIMIT = 2**16


class State(Enum):
    NEW = "has not answered yet"
    UP = ""
    STALLED = "makes no progress"
    BUSY = "answers nothing while it works"
    SILENT = "does not answer"
    DOWN = "is down"


class Health(Struct, frozen=True):
    heard_at: float
    moved_at: float
    state: State = State.NEW
    failure: str = ""  # why it is DOWN
    down_at: float = -math.inf
    excused_at: float = -math.inf  # when its silence could last be put down to its work
    quiet_seconds: float = 0.0  # for which it has had work of ours, and made no progress
    is_concurrent: bool = False  # it is known to answer checks while it works
    limit: int = _NO_LIMIT  # on its requests
    full_at: float = -math.inf
    full_seconds: float = 0.0  # for which the limit holds

    @property
    def is_reachable(self) -> bool:
        return self.state in (State.UP, State.STALLED, State.BUSY)

    @property
    def problem(self) -> str:
        return self.failure if self.state is State.DOWN else self.state.value


class Passed(Struct, frozen=True):
    """A check: it is well, and lists its models."""

    is_concurrent: bool = False


class Failed(Struct, frozen=True):
    problem: str
    is_gone: bool = False  # its process has ended
    is_sure: bool = True  # a busy engine may miss a check


class PeerSawStall(Struct, frozen=True):
    pass


class SaidFull(Struct, frozen=True):
    requests: int  # that it has, from all gateways


class Observed(Struct, frozen=True):
    """What has happened since the last of these, which come twice a second."""

    has_answered: bool
    has_moved: bool
    waited: float  # by the request that has waited longest for its next token
    counters_age: float = 0.0  # since then, they may have moved
    has_work: bool = False  # of any gateway's


Event = Passed | Failed | PeerSawStall | SaidFull | Observed


class Action(Enum):
    FORGET_CACHE = auto()
    TELL_PEERS = auto()  # of the stall


def step(health: Health, event: Event, now: float) -> tuple[Health, Action | None]:
    state = health.state
    match event:
        case Passed(is_concurrent):
            state = state if state is State.STALLED else State.UP
            is_concurrent |= health.is_concurrent
            return replace(health, state=state, heard_at=now, is_concurrent=is_concurrent), None
        case Failed(problem, is_gone, is_sure) if is_sure or state in (State.NEW, State.DOWN):
            down_at = health.down_at if state is State.DOWN else now
            down = replace(health, state=State.DOWN, failure=problem, down_at=down_at)
            return down, Action.FORGET_CACHE if is_gone else None
        case PeerSawStall() if state is State.UP:
            return replace(health, state=State.STALLED), None
        case SaidFull(requests):
            # With none of ours there, no request's end will tell us of room, so we ask ever later.
            is_again = (
                not requests and health.limit < _NO_LIMIT and health.moved_at < health.full_at
            )
            seconds = min(2 * health.full_seconds, FULL_SECONDS[1]) if is_again else FULL_SECONDS[0]
            return replace(health, limit=requests, full_at=now, full_seconds=seconds), None
        case Observed():
            after = _observe(health, event, now)
            is_news = after.state is State.STALLED and state is State.UP
            return after, Action.TELL_PEERS if is_news else None
    return health, None


def _observe(health: Health, seen: Observed, now: float) -> Health:
    heard_at = now if seen.has_answered or seen.has_moved else health.heard_at
    moved_at = now if seen.has_moved else health.moved_at
    is_excused = seen.has_work and not health.is_concurrent and now - heard_at < BUSY_SECONDS
    excused_at = now if is_excused else health.excused_at
    quiet = max(0.0, min(seen.waited, now - moved_at) - seen.counters_age)
    state, failure, limit, down_at = health.state, health.failure, health.limit, health.down_at
    if now - health.full_at >= health.full_seconds:
        limit = min(2 * limit + 1, _NO_LIMIT)
    if state in (State.NEW, State.DOWN):
        if state is State.NEW and now - heard_at >= SILENCE_SECONDS:
            state, failure, down_at = State.DOWN, State.SILENT.value, now
    elif now - max(heard_at, excused_at) >= SILENCE_SECONDS:
        state = State.SILENT
    elif now - heard_at >= SILENCE_SECONDS:
        state, quiet = State.BUSY, now - heard_at
    elif quiet >= STALL_SECONDS or (state is State.STALLED and not seen.has_moved):
        state = State.STALLED
    else:
        state = State.UP
    times = {
        "heard_at": heard_at,
        "moved_at": moved_at,
        "excused_at": excused_at,
        "down_at": down_at,
    }
    return replace(health, state=state, failure=failure, quiet_seconds=quiet, limit=limit, **times)


class Use(Enum):
    """Which requests a replica may get."""

    ANY = auto()  # It is in rotation.
    LAST_RESORT = auto()  # Only those that no other replica of its model can take.
    FINISHING = auto()  # It drains, so only those that were already waiting for it.
    NONE = auto()


def use_of(health: Health, *, is_ejected: bool, is_draining: bool) -> Use:
    if not health.is_reachable:
        return Use.NONE
    if is_draining:
        return Use.FINISHING
    return Use.ANY if health.state is State.UP and not is_ejected else Use.LAST_RESORT


class Verdict(Enum):
    """On a request that runs at the replica."""

    STAY = auto()
    MOVE = auto()  # if another replica can take it over
    GIVE_UP = auto()


def judge(health: Health, now: float, *, has_flowed: bool, moves: int, is_sure: bool) -> Verdict:
    """`is_sure`: that it makes no progress, which only its counters can show."""
    if health.state is State.UP:
        return Verdict.STAY
    # A request that is slow everywhere must get to finish somewhere.
    growth = 1 if has_flowed else 4**moves
    silent, quiet = (now - max(health.heard_at, health.excused_at)) / growth, health.quiet_seconds
    if silent >= GIVE_UP_SILENT_SECONDS or (is_sure and quiet >= GIVE_UP_SECONDS):
        return Verdict.GIVE_UP
    patience = MOVE_BEGUN_SECONDS if has_flowed else MOVE_WAITING_SECONDS * growth
    return Verdict.MOVE if silent >= SILENCE_SECONDS or quiet >= patience else Verdict.STAY
