"""A model over time: which version should run, how many replicas, and whether requests wait."""

import math

from ...routing.protocol.table import LiveAdapters, ModelEntry
from ..config.spec import ModelSpec
from ..decisions.fleet.outliers import Replacements
from ..decisions.fleet.scaling import Load, Scaler
from ..decisions.fleet.swapping import IDLE_SECONDS
from .clock import Clock
from .gateways import Gateways
from .notes import ModelNote
from .replica import Replica
from .states import IN_THE_TABLE, NO_REASON, Cause, ModelState, Reason

# For a version that was never started, so that trying again disturbs nothing.
_RETRY_SECONDS = 30.0
# Ray takes a moment to show room that has been given back.
_ROOM_SECONDS = 5.0


class Model:
    def __init__(self, wanted: ModelSpec, note: ModelNote, clock: Clock) -> None:
        self.wanted, self.good = wanted, note.good
        self.replicas: list[Replica] = []
        self.is_replacing = note.is_replacing  # a replica has been taken away on purpose
        self.is_removed = False
        self.why_refused = note.why_refused  # as the notes keep it
        self.discarded = ""  # the replica that `why_refused` names
        self.progress = NO_REASON  # what a roll waits for
        self.replacements = Replacements()
        self.gave_way_to = ""  # a model, for as long as that is why it sleeps
        self._now = clock.now
        self._had_extra = False  # when it last served, one replica was taking over from another
        self._refused = note.refused
        self._retry_at = math.inf
        self._scaler = Scaler(note.count)
        self._released_at = -math.inf  # by replicas that are gone

    @property
    def count(self) -> int:
        return 0 if self.is_removed else self._scaler.count

    @property
    def is_stopped(self) -> bool:
        """The wanted version has been given up, and the last good one runs instead."""
        refused, wanted = self._refused, self.wanted
        is_same = refused and refused.runs_like(wanted) and wanted.runs_like(refused)
        return bool(self.good and is_same)

    @property
    def target(self) -> ModelSpec:
        return self.good if self.good and self.is_stopped else self.wanted

    @property
    def stale(self) -> list[Replica]:
        return [r for r in self.replicas if r.is_outdated or not r.spec.runs_like(self.target)]

    @property
    def holders(self) -> list[Replica]:
        """The replicas that have room, and are to keep it."""
        return [replica for replica in self.replicas if replica.run and not replica.is_leaving]

    @property
    def is_trying(self) -> bool:
        """The wanted version has been put off, and not given up."""
        return self.is_stopped and self._retry_at < math.inf

    @property
    def can_go_back(self) -> bool:
        return self.good is not None and not self.good.runs_like(self.target)

    @property
    def expects_room(self) -> bool:
        if any(replica.is_leaving and replica.run for replica in self.replicas):
            return True
        released_at = max([self._released_at, *(r.released_at for r in self.replicas)])
        return self._now() - released_at < _ROOM_SECONDS

    @property
    def state(self) -> ModelState:
        if self.is_removed:
            return ModelState.STOPPING
        if self.is_stopped:
            return ModelState.ROLL_STOPPED
        if self.stale:
            return ModelState.ROLLING
        if any(replica.is_ready for replica in self.replicas):
            return ModelState.SERVING
        if not self.count and self.wanted.scaling.min == 0:
            return ModelState.ASLEEP
        is_hopeless = all(replica.is_hopeless for replica in self.replicas)
        return ModelState.UNAVAILABLE if is_hopeless else ModelState.STARTING

    def holds_requests(self, gateways: Gateways) -> bool:
        """While none serves. A client is rather told why, than kept waiting for nothing."""
        own = self.replicas
        is_rolling = self.is_replacing or self.can_go_back or self.stale or self._had_extra
        if self.is_removed or not (is_rolling or self.wanted.scaling.min == 0):
            return False
        # Gateways notice a death before we do. But one that never reached a replica which answers
        # us should say so.
        answering = (replica for replica in own if replica.is_ready and not replica.is_silent)
        if any(not (r.was_reached and gateways.have_lost(r.urls)) for r in answering):
            return False
        if not own or self.can_go_back or self.expects_room:
            return True
        return not all(replica.is_hopeless for replica in own)

    def entry(self, gateways: Gateways, max_length: int | None) -> ModelEntry:
        own, wanted, reason = self.replicas, self.wanted, ""
        if own and not any(replica.is_ready for replica in own):
            reason = f"{own[0].id} is {own[0].state.shown}. {own[0].reason.for_clients()}"
            reason += f" {own[0].growth}" * own[0].lacks_room
        live = None
        if wanted.has_adapters and not self.is_removed:
            is_coming = self.target.adapter_slots > 0 and bool(self.stale)
            live = LiveAdapters(wanted.adapters, wanted.adapter_folder or "", is_coming)
        return ModelEntry(
            wanted.name,
            reason.strip(),
            wanted.policy,
            self.holds_requests(gateways),
            self.target.lora_modules,
            # Another model may have them by now.
            aliases=() if self.is_removed else wanted.aliases,
            source=self.target.source,
            max_length=max_length,
            live=live,
            is_guarded=not any(r.run.is_outdated for r in own if r.run and r.state in IN_THE_TABLE),
        )

    def is_hopeless(self, replica: Replica) -> bool:
        return replica.is_broken or (replica.is_blocked and not self.expects_room)

    def note(self) -> ModelNote:
        refused = None if self.is_trying else self._refused
        # Ray's store may be a Redis on disk. The next controller learns these from what runs.
        good, refused = (
            None if spec and spec.may_hold_secrets else spec for spec in (self.good, refused)
        )
        return ModelNote(self._scaler.count, good, refused, self.why_refused, self.is_replacing)

    def remove(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        self._released_at = max(self._released_at, replica.released_at)

    def choose_outlier(self, gateways: Gateways) -> None:
        serving, name = [replica for replica in self.replicas if replica.is_ready], self.wanted.name
        outliers = {r.url: found for r in serving if (found := gateways.outlier(name, r.urls))}
        self.replacements.observe(outliers, len(serving), self._now())
        for replica in self.replicas:
            replica.is_outlier = replica.url == self.replacements.chosen

    def scale(self, load: Load) -> None:
        self._scaler.observe(self.wanted.scaling, self.wanted.target_requests, load, self._now())
        holders = self.holders
        is_stranded = any(r.is_drained for r in holders) and any(
            r.lacks_room for r in self.replicas
        )
        # An idle replica that has to move is not worth another model's room.
        if is_stranded and self.idle_seconds(len(holders)) >= IDLE_SECONDS:
            self._scaler.count = min(self._scaler.count, len(holders) - 1)

    def idle_seconds(self, count: int) -> float:
        return self._scaler.idle_seconds(count, self._now())

    def give_way(self, replica: Replica, to: str) -> None:
        """If its load still needs the replica, the count rises again, and a new one waits."""
        replica.gives_way_to = self.gave_way_to = to
        replica.retire()
        self._scaler.count = min(self._scaler.count, len(self.holders))
        self.is_replacing = False  # or it would be the first to choose the room

    def stop_roll(self, why: Reason, *, for_now: bool) -> None:
        """Does nothing where there is no good version to go back to."""
        if self.can_go_back:
            self._refused, self.why_refused = self.wanted, str(why)
            self._retry_at = self._now() + _RETRY_SECONDS if for_now else math.inf

    def try_again(self) -> None:
        self._refused, self.why_refused, self.discarded = None, "", ""

    def review(self) -> None:
        replicas, now = self.replicas, self._now()
        # Trying again would retire a replica of the good version that is still starting.
        is_calm = all(r.was_reached or r.is_hopeless for r in replicas)
        if self._refused and (not self.is_stopped or (is_calm and now >= self._retry_at)):
            self.try_again()
        if any(replica.was_reached and replica.is_ready for replica in replicas):
            self._had_extra = len(replicas) > self.count
        if any(replica.is_ready for replica in replicas):
            self.gave_way_to = ""
        new = [replica for replica in replicas if replica.spec.runs_like(self.target)]
        served = [replica for replica in replicas if replica.has_served]
        if self.good is None and served:
            self.good = next((r for r in served if r not in new), served[0]).spec
        if any(replica.has_served for replica in new):
            if self.can_go_back:
                self.replacements = Replacements()  # the last version's outliers say nothing of it
            self.good = self.target  # from here on, a failure is a replica's and not the version's
        elif self.can_go_back and (broken := next((r for r in new if r.is_broken), None)):
            self.discarded = broken.id
            self.stop_roll(Cause.DID_NOT_START.of(broken.id, broken.last_failure), for_now=False)
        if not self.stale and all(replica.is_ready for replica in replicas):
            self.is_replacing = False
