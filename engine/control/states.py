"""What replicas, models and nodes can be, and why. Code compares these values, never their text."""

import enum

from msgspec import Struct

from ..config.errors import EngineError


class ReplicaState(enum.StrEnum):
    WAITING = "waiting"  # for room
    RESERVED = "reserved"  # it has room, and its engine is yet to be started
    DOWNLOADING = "downloading"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def shown(self) -> "ReplicaState":
        return ReplicaState.WAITING if self is ReplicaState.RESERVED else self


class ModelState(enum.StrEnum):
    STARTING = "starting"
    SERVING = "serving"
    ROLLING = "rolling"
    ROLL_STOPPED = "roll stopped"
    ASLEEP = "asleep"
    UNAVAILABLE = "unavailable"
    STOPPING = "stopping"


class Cause(enum.Enum):
    """Each with its wording, in which a reason's facts fill the gaps."""

    NONE = ""
    # Of a replica that does not serve yet, or not for much longer.
    NO_ROOM = "{}"
    MAY_LACK_ROOM = "{} Its model is yet to be looked up."
    ROOM_REFUSED = "Ray did not grant its room on {}: {}."
    OLD_STOPS_FIRST = "There is no spare room, so a replica of the old version must stop first."
    LOOKING_UP = "Its model is being looked up."
    CANNOT_LOAD = "{} cannot be loaded: {}"
    CARD_BUSY = "Another engine on the same card is starting or stopping."
    SUSPECT = "Gateways get no progress from it. It is replaced unless its engine shows some."
    EJECTED = "Gateways have ejected it, because it {}."
    OUTLIER_REPLACED = "It is being replaced, because it {}."
    OUTLIER_KEPT = (
        "Gateways have ejected it, because it {}. Replacing such replicas has not helped, so it "
        "stays. See its log and its node, and then use `warmgate restart`."
    )
    FINISHING = "It finishes its requests, for up to {:g} s."
    # Of a swap.
    GETS_ROOM = "There is no spare room, so it gets that of {}."
    AWAITS_TURN = (
        "There is no spare room. It gets that of {}, once that is idle or has had its turn."
    )
    IN_LINE = "There is no spare room. It waits for another model to give way."
    DOWNLOADING_FIRST = "Its weights are fetched before another model gives way to it."
    TO_GIVE_WAY = "It gives way to {} once it is idle or has had its turn."
    GIVING_WAY = "It gives way to {}, and first finishes its requests."
    GAVE_WAY = "It gave way to {}."
    MOVING = "It shares a node with others of its model, so one on another node replaces it."
    # Of Ray's autoscaler.
    NODE_COMING = "There is no spare room, so Ray's autoscaler has been asked for a node."
    NODE_OVERDUE = "The node that Ray's autoscaler was asked for has not come within {:g} s."
    NODE_REFUSED = (
        "Ray's autoscaler adds no node for it: each group of workers is at its largest size, or "
        "does not offer what it needs."
    )
    NODES_USELESS = (
        "Ray's autoscaler has added {} nodes that cannot run it, and is asked for no more until "
        "the model is changed. Name a fitting `accelerator`."
    )
    GROUPS_FULL = "No pod is added for it, because `maxReplicas` allows no more ({})."
    NO_GROUP_SUITS = "No pod is added for it, because no group of workers suits it ({})."
    # Of a run that failed.
    ENGINE_FAILED = "The engine {} {}"
    ACTOR_FAILED = "The actor {} failed: {}"
    CUT_OFF = "Neither gateways nor the controller hear from {}."
    STUCK = "Its engine was stuck: it made no progress in {:.0f} s of watching."
    START_TIMED_OUT = "It produced nothing within {:g} s of its start. See `start_seconds`."
    # Of a roll.
    DOWNLOADING = "Its weights are fetched before an old replica makes room."
    DOWNLOAD_FAILED = "Its download on {} {}"
    DID_NOT_START = "{} did not start. {}"
    ROLL_STOPPED = "Its new version is not used, and the last good one stays. {}"
    # Of a node.
    NODE_UNCHECKED = "it is being checked"
    NODE_DIED = "it has died ({})"
    NODE_SILENT = "it does not answer Ray's calls ({})"
    NODE_STARTS_NOTHING = "Ray started nothing on it within {} s"
    NODE_DRAINED = "it is drained, until `warmgate drain {} --undo`"
    PACKAGE_BROKEN = "its package {} is broken ({}). Install it again there"
    OTHER_RELEASE = "its warmgate {} cannot work with this one. Install the same release"

    def of(self, *facts: object) -> "Reason":
        return Reason(self, facts)


class Reason(Struct, frozen=True):
    cause: Cause = Cause.NONE
    facts: tuple[object, ...] = ()
    public_facts: tuple[object, ...] = ()  # where `facts` hold an engine's log

    def __bool__(self) -> bool:
        return self.cause is not Cause.NONE

    def __str__(self) -> str:
        return self.cause.value.format(*self.facts)

    def for_clients(self) -> str:
        return self.cause.value.format(*self.public_facts or self.facts)


NO_REASON = Reason()


class CannotWork(EngineError):
    """Ends the controller for good."""


IN_THE_TABLE = (ReplicaState.READY, ReplicaState.DRAINING)
