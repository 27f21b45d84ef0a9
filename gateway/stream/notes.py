"""Takes an engine's notes of its token ids out of a stream, and keeps them from the client.

The other end is engine/node/guard/warmgate_replay. What a note says is the engines' affair.
"""

from ..server.headers import REPLAY
from ..upstream.connection import Head
from .writer import Writer

_MARK = b"\x1e"  # stands before and after each
_ABORTED = b"\x18"
_EVENT_END = b"\n\n\r\n"  # and the end of its chunk


def has_notes(head: Head) -> bool:
    return REPLAY in head.fields


class NoteTaker:
    has_aborted = False  # the engine says that it gave the answer up
    is_in_note = False

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def feed(self, data: bytes) -> bytes:
        """Returns the rest. A note may begin in one read and end in another."""
        pieces = data.split(_MARK)
        said, noted = pieces[self.is_in_note :: 2], b"".join(pieces[not self.is_in_note :: 2])
        self.is_in_note ^= len(pieces) % 2 == 0
        if noted.endswith(_ABORTED):
            self.has_aborted, noted = True, noted[:-1]
        if noted and (transcript := self._writer.transcript):
            transcript.add_notes(noted)
        return b"".join(said)

    def write_chunk(self, chunk: bytes) -> None:
        """The fast path: one HTTP chunk of whole events, which nearly always ends in one note."""
        pieces, writer = chunk.split(_MARK), self._writer
        if len(pieces) == 3 and pieces[2] == _EVENT_END:
            if transcript := writer.transcript:
                transcript.notes += pieces[1]
            events = pieces[0].partition(b"\n")[2]
            writer.write_chunk(b"%x\r\n%b\n\n\r\n" % (len(events) + 2, events))
        elif len(pieces) == 1:
            writer.write_chunk(chunk)
        else:
            writer.write(self.feed(chunk.partition(b"\n")[2][:-2]), False)
