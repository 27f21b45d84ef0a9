"""Real vLLM's streams, cut at every byte. The client gets the whole answer or an error.

For speed there are no sockets: the bytes go straight to the connection that would have read them.
"""

import json
import os
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
from aiohttp import HttpVersion11

from tests.support.recorded import (
    CELLS,
    NOTED_HEAD,
    cell,
    events_of,
    meaning,
    notes_of,
    without_notes,
)
from tests.support.upstreams import END, STREAM_HEAD, chunk
from warmgate.gateway.routes import FORWARDED
from warmgate.gateway.server.buffers import Hold
from warmgate.gateway.server.headers import REPLAY
from warmgate.gateway.stream.relay import Relay
from warmgate.gateway.stream.resume.resumption import Resumption
from warmgate.gateway.stream.resume.seam import Seam
from warmgate.gateway.stream.resume.shapes import CannotResume
from warmgate.gateway.stream.writer import Writer
from warmgate.gateway.upstream.connection import UpstreamConnection
from warmgate.routing.outcome import End

pytestmark = pytest.mark.slow
SECOND_CUTS = 200 if os.environ.get("TEST_THOROUGH") else 4


class Idle:
    """Takes any call, in place of a socket or a pool."""

    def __getattr__(self, name):
        return lambda *arguments: {"get_extra_info": self, "fileno": -1}.get(name)


IDLE = Idle()


def on_the_wire(stream):
    """As an engine writes it: the head, a chunk for each event, and the end."""
    head = NOTED_HEAD if notes_of(stream) else STREAM_HEAD
    return [head, *map(chunk, events_of(stream)), END]


def up_to(reads, length):
    for read in reads:
        if length > 0:
            yield read[:length]
        length -= len(read)


class Client:
    """One request's writer and resumption, with the attempts that the pipeline would make."""

    source = None

    def __init__(self, cell):
        self.cell, self.written, self.has_output = cell, [], False
        self.transport = SimpleNamespace(write=self.written.append, is_closing=bool)
        self.answer, kept = (Hold(defaultdict(int), 2**30, bool) for _ in range(2))
        self.read_from = self.count_unsent = IDLE.anything
        self.writer = Writer(self, self.transport, HttpVersion11, True)
        self.resumption = Resumption(cell.path, [json.dumps(cell.body).encode()], True, kept)
        self.writer.transcript = self.resumption.transcript
        self.is_done = False

    def relay(self, reads, splice=None):
        def on_output():
            self.has_output = True

        relay = Relay(
            self.writer, self.answer, FORWARDED[self.cell.path].dialect, b"", on_output, splice
        )
        connection = UpstreamConnection(Idle())
        connection.transport = IDLE
        done = relay.start(connection, [])
        for read in reads:
            if not done.done():
                connection.data_received(read)
        if not done.done():
            connection.connection_lost(ConnectionResetError())
        self.is_done = done.result() is End.ANSWERED

    async def go_on(self, answer, cut=2**30):
        """`answer` gives the next engine's stream, for the notes that it is sent."""
        if self.is_done:
            return
        if not self.has_output:
            seam = Seam.after_opening(self.writer.tail) if self.writer.writes else None
            step = self.resumption.from_start(seam)
        else:
            await self.resumption.read(self.writer.writes)
            if (step := self.resumption.ending()) is None:
                step = await self.resumption.next_request(no_tokenizer)
        if isinstance(step, bytes):
            self.writer.write(step, True)
            self.is_done = True
        else:
            self.relay(up_to(on_the_wire(answer(b"".join(step.body[:-1]))), cut), step.splice)

    @property
    def stream(self):
        chunks = b"".join(self.written).partition(b"\r\n\r\n")[2]
        return b"".join(chunks.split(b"\r\n")[1::2])


async def no_tokenizer(path, document):
    raise CannotResume("there is no tokenizer")


def distinct_cuts(cell, reads):
    """Tries every byte, and gives one cut for each state that the gateway can be left in."""
    cuts = {}
    for cut in range(sum(map(len, reads)) + 1):
        (client := Client(cell)).relay(up_to(reads, cut))
        notes = client.resumption.transcript.whole_notes()
        cuts.setdefault((b"".join(client.written), notes, client.has_output), cut)
    return cuts.values()


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("has_notes", [True, False], ids=["replayed", "repeated"])
async def test_cut_once_or_twice_a_stream_is_whole(name, has_notes):
    recorded, chance = cell(name), random.Random(name)
    reads = on_the_wire(recorded.first if has_notes else recorded.stock)
    undisturbed = meaning(without_notes(recorded.first))
    second = recorded.replay if has_notes else lambda _: without_notes(recorded.second)
    third = recorded.replay if has_notes else lambda _: recorded.stock
    for cut in distinct_cuts(recorded, reads):
        for again in (2**30, cut, *chance.sample(range(len(recorded.second)), SECOND_CUTS)):
            (client := Client(recorded)).relay(up_to(reads, cut))
            await client.go_on(second, again)
            await client.go_on(third)
            assert client.is_done and meaning(client.stream) == undisturbed, (cut, again)


@pytest.mark.parametrize("name", CELLS)
async def test_a_second_answer_that_differs_is_never_joined_to_the_first(name):
    """Each event in turn is left out of the second stream, or comes twice."""
    recorded, chance = cell(name), random.Random(name)
    events = events_of(without_notes(recorded.second))
    first, refused = on_the_wire(recorded.first), 0
    for at in range(len(events) - 1):
        for changed in (events[:at] + events[at + 1 :], events[: at + 1] + events[at:]):
            (client := Client(recorded)).relay(first[: chance.randint(at + 2, len(events))])
            had, other = client.stream, b"".join(changed)
            try:
                for _ in ("replay", "repetition", "nothing is left"):
                    await client.go_on(lambda _, other=other: other)
                if not (client.is_done or client.has_output):
                    raise CannotResume("its openings differ until its attempts are used up")
            except CannotResume:
                refused += 1
                assert client.stream == had, at
            else:  # what the client had also begins the other answer, and it got all of that
                assert client.is_done, at
                whole = meaning(without_notes(recorded.first)), meaning(other, is_numbered=False)
                assert meaning(client.stream) in whole, at
    assert refused > len(events)


@pytest.mark.parametrize("name", CELLS)
async def test_no_note_reaches_the_client_however_reads_divide_a_stream(name):
    recorded = cell(name)
    head, *chunks = on_the_wire(recorded.first)
    events = events_of(recorded.first)
    pairs = [chunk(b"".join(events[at : at + 2])) for at in range(0, len(events), 2)]
    for reads in (chunks, [*pairs, END], [bytes([byte]) for byte in b"".join(chunks)]):
        (client := Client(recorded)).relay([head, *reads])
        assert client.stream == without_notes(recorded.first)
        assert REPLAY not in client.written[0]
        assert client.resumption.transcript.notes == notes_of(recorded.first)
