"""The upstream parser and the relay without sockets, so that a test decides every cut."""

from collections import defaultdict
from types import SimpleNamespace

import httptools
from aiohttp import HttpVersion11

from warmgate.gateway.dialects.chat import CHAT
from warmgate.gateway.server.buffers import Hold
from warmgate.gateway.stream.relay import Relay
from warmgate.gateway.stream.writer import Writer
from warmgate.gateway.upstream.connection import UpstreamConnection
from warmgate.routing.outcome import End


class _Transport:
    def __init__(self):
        self.written, self.closed = b"", False

    def write(self, data):
        self.written += data

    def writelines(self, pieces):
        pass

    def resume_reading(self):
        pass

    def abort(self):
        self.closed = True

    def get_extra_info(self, name):
        return SimpleNamespace(setsockopt=lambda *option: None)

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0


def read_answer(pieces, dialect=CHAT):
    """What a client reads, when the engine sends these pieces and then closes."""
    to_client, to_engine = _Transport(), _Transport()
    upstream = UpstreamConnection(SimpleNamespace(lose=lambda _: None, put=lambda _: None))
    upstream.connection_made(to_engine)
    client = SimpleNamespace(
        transport=to_client,
        read_from=lambda source: None,
        count_unsent=lambda size: None,
        answer=Hold(defaultdict(int), 2**30, lambda account: False),
    )
    relay = Relay(
        Writer(client, to_client, HttpVersion11, True),
        client.answer,
        dialect,
        b"",
        lambda: None,
        None,
    )
    done = relay.start(upstream, [])
    for piece in pieces:
        if not to_engine.closed:
            upstream.data_received(piece)
    upstream.connection_lost(None)
    is_whole = done.result() is End.ANSWERED
    body, ends = [], []
    callbacks = SimpleNamespace(on_body=body.append, on_message_complete=lambda: ends.append(1))
    httptools.HttpResponseParser(callbacks).feed_data(to_client.written)
    assert len(ends) == is_whole, "the client must see an end exactly if the answer was whole"
    head = to_client.written.partition(b"\r\n\r\n")[0]
    return SimpleNamespace(whole=is_whole, head=head, body=b"".join(body))
