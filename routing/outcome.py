"""What follows a call to an engine, or a refusal of the gateway's own. Start at `outcome`.

    the client has the whole answer ---------------------------------> FINISH
    another replica may do better --+-- the client has had nothing --> RETRY
                                    `-- it has had a part -----------> RESUME
    this model cannot answer -------+-- its route has another -------> FALL_BACK
                                    `-- or else ---------------------> FAIL

A replica's death always earns another call. A living replica's error earns one at a replica that
is well. At one that fails too, it is paid from the model's budget, so retries cannot multiply an
outage.
"""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto

from msgspec import Struct

from .poison import HEAVY, LIGHT

MAX_FAILURES = 4  # of replicas that had the request
MAX_ATTEMPTS = 32  # with those that could not be reached
_BUDGET_MOST = 10.0
_BUDGET_PER_REQUEST = 0.1
_BUDGET_PER_SECOND = 0.5
_LONGEST_PAUSE_SECONDS = 2.0
# An answer that is not streamed shows nothing until it ends, so only an early death points to it.
_EARLY_SECONDS = 5.0
# A death this soon after a request's arrival is hardly chance.
INSTANT_SECONDS = 0.5


class End(Enum):
    ANSWERED = auto()  # the client has the whole answer
    # These three are the engine's own word, and are held back from the client.
    ERROR = auto()  # a 5xx or an error event, as a dying vLLM also sends
    REFUSED = auto()  # a 4xx
    FULL = auto()
    ABORTED = auto()  # the engine was told to end, and gave the answer up
    BROKEN = auto()  # the answer or the connection ended early
    LEFT = auto()  # we gave the replica up, for its lack of progress
    UNSENT = auto()  # the engine never had the request
    DIVERGED = auto()  # a resumed answer did not join the first part. No fault of the replica's


# Where the engine lives on, these count against it if another replica answers.
FAULTS = (End.ERROR, End.REFUSED, End.BROKEN)


class Sent(Enum):
    """What the client has had."""

    NOTHING = auto()
    RESUMABLE = auto()
    UNRESUMABLE = auto()
    ALL_TEXT = auto()  # it lacks only what needs no replica


class Other(Enum):
    """The best replica that has not had the request."""

    NONE = auto()
    FAILING = auto()  # its last answer was an error too
    WELL = auto()


class EngineError(Struct, frozen=True, gc=False):
    """What an engine's error means, whichever kind of server has worded it."""

    status: int
    says_full: bool = False
    is_too_long: bool = False
    is_of_adapter: bool = False  # It is broken or not loaded yet, which is no fault of a replica.

    def end(self, has_work: bool) -> End:
        """From a replica that is idle and gives no such reason, 429 and 503 are just errors."""
        if self.status not in (429, 503):
            return End.REFUSED if 400 <= self.status < 500 else End.ERROR
        return End.FULL if has_work or self.says_full or self.is_of_adapter else End.ERROR


class Called(Struct, frozen=True):
    """A call has ended."""

    end: End
    sent: Sent
    has_died: bool  # The engine has, so its error is no answer.
    other: Other
    is_doubted: bool  # Another replica may well take what this one has refused.
    is_overdue: bool  # The request has waited for room as long as it may.
    is_excused: bool = False  # The error says nothing against the replica.
    error: EngineError | None = None  # Only one that the client could still be given.


class Refused(Struct, frozen=True):
    """The gateway itself has refused the request for this model."""

    status: int


class Spare(Struct, frozen=True):
    """Another model of the request's route. One that it has left for a trouble cannot answer."""

    can_answer: bool  # It serves, or is about to.
    is_no_longer: bool  # Its context is known to be no longer than the present model's.


class Fallback(StrEnum):
    """Why a request left a model for its route's fallback."""

    UNAVAILABLE = "unavailable"
    OVERLOADED = "overloaded"
    FAILED = "failed"
    TOO_LONG = "too_long"


class Step(Enum):
    FINISH = auto()
    RETRY = auto()
    RESUME = auto()
    FALL_BACK = auto()
    FAIL = auto()  # The client gets a living engine's error if there was one, or else ours.


class History(Struct, frozen=True, gc=False):
    last: End | None = None
    attempts: int = 0
    failures: int = 0
    moves: int = 0
    fulls: int = 0
    error: EngineError | None = None  # The one that the client gets if no replica does better.

    @property
    def pause(self) -> float:
        """Or a request to which all say that they are full would make them look full to all."""
        is_again = self.last is End.FULL and self.fulls > 2
        return min(0.01 * 2.0 ** min(self.fulls, 16), _LONGEST_PAUSE_SECONDS) if is_again else 0.0


class Budget(Struct, frozen=True):
    """One model's retries."""

    left: float = _BUDGET_MOST
    requests: int = 0  # the model's total, when it was last refilled
    at: float = 0.0

    def refilled(self, requests: int, now: float) -> "Budget":
        earned = (requests - self.requests) * _BUDGET_PER_REQUEST + (
            now - self.at
        ) * _BUDGET_PER_SECOND
        return Budget(min(self.left + earned, _BUDGET_MOST), requests, now)


class Outcome(Struct, frozen=True):
    step: Step
    history: History = History()
    budget: Budget = Budget()
    is_fault: bool = False  # It counts against the replica, if another one then answers.
    fallback: tuple[int, Fallback] | None = None  # Which of the spares takes over, and why.
    is_passing: bool = False  # It fails for a reason that another model in trouble would not have.


def outcome(
    event: Called | Refused, history: History, budget: Budget, spares: Sequence[Spare] = ()
) -> Outcome:
    if isinstance(event, Refused):
        return _give_up(event.status, history, budget, spares, is_fault=False)
    end, history = event.end, _after(history, event)
    if end is End.ANSWERED or event.sent is Sent.ALL_TEXT:
        return Outcome(Step.FINISH, history, budget)
    has_failed = end in FAULTS and not event.has_died
    is_fault, cost = (
        has_failed and not event.is_excused,
        has_failed and event.other is not Other.WELL,
    )
    is_hopeless = (
        event.sent is Sent.UNRESUMABLE
        or history.failures >= MAX_FAILURES
        or history.attempts >= MAX_ATTEMPTS
        or (end is End.FULL and event.is_overdue)
        or (end is End.REFUSED and not event.is_doubted)
        # A connection may hold the second time. An error would only be given again.
        or (has_failed and event.other is Other.NONE and end is not End.BROKEN)
    )
    if is_hopeless or budget.left < cost:
        return _give_up(502, history, budget, spares, is_fault)
    step = Step.RETRY if event.sent is Sent.NOTHING else Step.RESUME
    return Outcome(step, history, Budget(budget.left - cost, budget.requests, budget.at), is_fault)


def _after(history: History, call: Called) -> History:
    # A refusal tells the client what to change, which a later 5xx does not.
    is_final = call.has_died or (history.error and 400 <= history.error.status < 429)
    return History(
        end := call.end,
        history.attempts + (end is not End.FULL),
        history.failures + (end in (*FAULTS, End.ABORTED, End.LEFT)),
        history.moves + (end is End.LEFT),
        history.fulls + (end is End.FULL),
        history.error if is_final else call.error or history.error,
    )


def _give_up(
    status: int, history: History, budget: Budget, spares: Sequence[Spare], is_fault: bool
) -> Outcome:
    if why := _why_fall_back(status, history.error):
        for position, spare in enumerate(spares):
            if spare.can_answer and not (why is Fallback.TOO_LONG and spare.is_no_longer):
                return Outcome(Step.FALL_BACK, history, budget, is_fault, (position, why))
    is_passing = why is Fallback.TOO_LONG and not all(spare.is_no_longer for spare in spares)
    return Outcome(Step.FAIL, history, budget, is_fault, is_passing=is_passing)


def _why_fall_back(own_status: int, error: EngineError | None) -> Fallback | None:
    """None for the client's own mistake."""
    if not error:
        ours = {429: Fallback.OVERLOADED, 502: Fallback.FAILED, 503: Fallback.UNAVAILABLE}
        return ours.get(own_status)
    if error.is_too_long:
        return Fallback.TOO_LONG
    if error.status in (429, 503):
        return Fallback.OVERLOADED
    return Fallback.FAILED if error.status >= 500 or error.is_of_adapter else None


class Death(Struct, frozen=True):
    """Of an engine that had the request."""

    seconds: float  # after it was sent
    is_streamed: bool
    had_output: bool
    was_alone: bool
    was_suspect: bool  # of an earlier death
    was_only_suspect: bool
    may_share_cause: bool  # with that earlier death


def blame(death: Death) -> int:
    """How much a crash counts against the request's body, if at all."""
    if death.had_output or not (death.is_streamed or death.seconds < _EARLY_SECONDS):
        return LIGHT if death.was_alone else 0
    if death.was_suspect and not death.was_only_suspect:
        return 0  # a second death says nothing if it catches several suspects
    is_telling = death.seconds < INSTANT_SECONDS and not (
        death.was_suspect and death.may_share_cause
    )
    return HEAVY if is_telling else LIGHT
