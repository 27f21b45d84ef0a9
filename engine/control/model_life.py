"""A model over time: which version should run, how many replicas, and whether requests wait."""

import time
from collections.abc import Sequence

from ..config.spec import ModelSpec
from ..decisions.scaling import Load, Scaler
from .notes import ModelNote
from .replica_life import ReplicaLife

# For a version that was never started, so that trying again disturbs nothing.
_RETRY_SECONDS = 30.0
# Ray takes a moment to show room that has been given back.
_ROOM_SECONDS = 5.0


class ModelLife:
    def __init__(self, wanted: ModelSpec, note: ModelNote) -> None:
        self.wanted = wanted
        self.good = note.good
        self.is_replacing = note.is_replacing  # a replica has been taken away on purpose
        self.is_removed = False
        self.why_refused = note.why_refused
        self.discarded = ""  # the replica that `why_refused` names
        self.progress = ""  # what a roll waits for
        self._refused = note.refused
        self._retry_at = float("inf")
        self._scaler = Scaler(note.count)
        self._last_leaving = float("-inf")

    @property
    def count(self) -> int:
        return 0 if self.is_removed else self._scaler.count

    @property
    def is_stopped(self) -> bool:
        """The wanted version has been given up, and the last good one runs instead."""
        return bool(self.good and self._refused and self._refused.runs_like(self.wanted))

    @property
    def target(self) -> ModelSpec:
        return self.good if self.good and self.is_stopped else self.wanted

    @property
    def is_trying(self) -> bool:
        """The wanted version has been put off, and not given up."""
        return self.is_stopped and self._retry_at < float("inf")

    @property
    def can_go_back(self) -> bool:
        return self.good is not None and not self.good.runs_like(self.target)

    @property
    def expects_room(self) -> bool:
        return time.monotonic() - self._last_leaving < _ROOM_SECONDS

    def note(self) -> ModelNote:
        refused = None if self.is_trying else self._refused
        return ModelNote(
            self._scaler.count, self.good, refused, self.why_refused, self.is_replacing
        )

    def scale(self, load: Load) -> None:
        spec = self.wanted
        self._scaler.observe(spec.scaling, spec.target_requests, load, time.monotonic())

    def stop_roll(self, why: str, *, for_now: bool) -> None:
        self._refused, self.why_refused = self.wanted, why
        self._retry_at = time.monotonic() + _RETRY_SECONDS if for_now else float("inf")

    def try_again(self) -> None:
        self._refused, self.why_refused, self.discarded = None, "", ""

    def review(self, replicas: Sequence[ReplicaLife]) -> None:
        # Trying again would retire a replica of the good version that is still starting.
        is_calm = all(r.was_reached or r.is_hopeless for r in replicas)
        is_due = is_calm and time.monotonic() >= self._retry_at
        if self._refused and (not self.is_stopped or is_due):
            self.try_again()
        for replica in replicas:
            is_going = replica.is_leaving and replica.run
            released = time.monotonic() if is_going else replica.released_at
            self._last_leaving = max(self._last_leaving, released)
        new = [replica for replica in replicas if replica.spec.runs_like(self.target)]
        served = [replica for replica in replicas if replica.has_served]
        if self.good is None and served:
            self.good = next((r for r in served if r not in new), served[0]).spec
        if any(replica.has_served for replica in new):
            self.good = self.target  # from here on, a failure is a replica's and not the version's
        elif self.can_go_back and (broken := [replica for replica in new if replica.is_broken]):
            self.discarded = broken[0].id
            self.stop_roll(f"{broken[0].id} did not start. {broken[0].last_failure}", for_now=False)
        if new == list(replicas) and all(replica.state == "ready" for replica in replicas):
            self.is_replacing = False

    def holds_requests(self, replicas: Sequence[ReplicaLife]) -> bool:
        """While none serves. A client is rather told why, than kept waiting for nothing."""
        if self.is_removed or not (self.is_replacing or self.wanted.scaling.min == 0):
            return False
        if any(replica.state == "ready" for replica in replicas):
            return False  # a gateway that cannot reach it should say so
        if not replicas or self.can_go_back or self.expects_room:
            return True
        return not all(replica.is_hopeless for replica in replicas)
