"""The Ray actor that holds the controller's lease. It is safe to lose."""

import time

LEASE_SECONDS = 6.0


class StateActor:
    def __init__(self) -> None:
        self._holder = ""
        self._expires = 0.0

    def lease(self, holder: str) -> str:
        """Takes or renews the lease if it can. Returns who holds it."""
        now = time.monotonic()
        if holder == self._holder or now >= self._expires:
            self._holder, self._expires = holder, now + LEASE_SECONDS
        return self._holder

    def seize(self, holder: str) -> None:
        self._holder, self._expires = holder, time.monotonic() + LEASE_SECONDS

    def give_up(self, holder: str) -> None:
        if holder == self._holder:
            self._expires = 0.0
