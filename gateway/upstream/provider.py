"""What a server that we do not run has said that holds for later requests too."""

import contextlib
import email.utils
import math
import time

from yarl import URL

from ...routing.protocol.table import HostedModel
from ..errors import Refusal, unavailable
from .connection import Head

_LONGEST_PAUSE_SECONDS = 600.0
_LACKS_SECONDS = 60.0  # Then a route that it lacked is tried again.
_LACKS, _REFUSES_KEY = (404, 405, 501), (401, 402, 403)


class Provider:
    def __init__(self, model: HostedModel) -> None:
        self.model = model
        self.problem = ""
        self._paused_until = -math.inf
        self._lacks_until: dict[str, float] = {}
        # As in an SDK's base URL, its path takes the place of /v1.
        self._base = URL(model.url).raw_path.rstrip("/") or "/v1"

    def path_of(self, path: str) -> str:
        if path.startswith("/v1/"):
            return self._base + path.removeprefix("/v1")
        return self._base.removesuffix("/v1") + path

    def refusal(self, path: str, is_of_route: bool = True) -> Refusal | None:
        """Why it is not to be asked now. A route passes it over for these."""
        name, now = self.model.name, time.monotonic()
        if now < self._lacks_until.get(path, 0):
            message = f"The server of {name} does not answer {path} for this model."
            if is_of_route:
                return unavailable("model_unavailable", f"{message} No other model can now.")
            return Refusal(404, "route_not_found", message)
        if (left := self._paused_until - now) > 0:
            headers = {"Retry-After": str(math.ceil(left))}
            message = f"The server of {name} asks for a pause. Try again in {math.ceil(left)} s."
            return Refusal(429, "provider_rate_limit", message, headers=headers)
        return None

    def hear(self, path: str, head: Head, is_of_route: bool) -> Refusal | None:
        """Returns what takes the place of an answer that is not the client's to see."""
        status, now = head.status, time.monotonic()
        self.problem = ""
        if status in _REFUSES_KEY:  # Its text may quote the key.
            self.problem = f"The server of {self.model.name} refuses our key, with {status}."
            return unavailable("model_unavailable", self.problem)
        if status in _LACKS:
            self._lacks_until[path] = now + _LACKS_SECONDS
        elif status == 429 or (status in (503, 529) and b"retry-after" in head.fields):
            self._paused_until = max(self._paused_until, now + pause_seconds(head))
        else:
            return None
        return self.refusal(path, is_of_route)


def pause_seconds(head: Head) -> float:
    """Retry-After is in seconds, or a date."""
    text, seconds = head.fields.get(b"retry-after", b"").decode(errors="replace"), 1.0
    with contextlib.suppress(ValueError):
        seconds = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    with contextlib.suppress(ValueError):
        seconds = float(text)
    return min(seconds, _LONGEST_PAUSE_SECONDS) if seconds > 0.1 else 0.1
