"""Why a key that the operator has revoked may still work at this gateway."""

import logging
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client.core import GaugeMetricFamily

Cause = Literal["file", "controller", "key_file", "two_homes"]

log = logging.getLogger(__name__)


class Staleness:
    def __init__(self) -> None:
        self.notes: dict[Cause, str] = {}

    def note(self, cause: Cause, text: str) -> None:
        """An empty text says that this cause is gone."""
        if text and text != self.notes.get(cause):
            log.warning("%s", text)
            self.notes[cause] = text
        elif not text and self.notes.pop(cause, ""):
            log.info("Revocations no longer wait for: %s", cause)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        text = "1 while a key that was revoked may still work here."
        gauge = GaugeMetricFamily("warmgate_revocations_stalled", text, labels=["cause"])
        for cause in get_args(Cause):
            gauge.add_metric([cause], cause in self.notes)
        yield gauge
