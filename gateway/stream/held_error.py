"""An engine's error that the client has not had yet, since another replica may do better."""

from typing import NamedTuple

from ..upstream.connection import Head
from .writer import Writer


class HeldError(NamedTuple):
    replica: str
    head: Head
    own_headers: bytes
    body: bytes  # Or a stream, from its error event on.
    writes: int  # That the client had had by then.

    def fits(self, writer: Writer) -> bool:
        is_event = self.head.status == 200 and self.head.is_event_stream
        return writer.writes == self.writes if is_event else not writer.status

    def send_to(self, writer: Writer) -> None:
        if writer.status:
            writer.write(self.body, True)
        else:
            writer.begin(self.head, self.own_headers, self.body)
