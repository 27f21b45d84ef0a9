"""Clients that sit idle, read slowly or send very many tiny items hurt nobody else."""

import asyncio
import contextlib
import errno
import gzip
import io
import json
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.gateways import chat
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.gateway import skim
from warmgate.gateway.cluster import descriptors
from warmgate.gateway.errors import Refusal
from warmgate.gateway.request import read, summary
from warmgate.gateway.routes import FORWARDED
from warmgate.gateway.server import clients, connection
from warmgate.gateway.server.buffers import ANSWERS, ARRIVING, CONNECTIONS, KEPT

pytestmark = pytest.mark.slow

LARGE = b'"%b"' % (b"x" * 2_000_000)
LIVEZ = b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n"


def post(body, headers=b""):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n%b"
    return head % (headers, len(body), body)


@pytest.fixture
def connect(monkeypatch):
    """Opens a connection that sends this, and reads nothing."""
    monkeypatch.setattr(clients, "SLOW_SECONDS", 0.05)

    async def connect(gateway, data):
        sock, loop = stack.enter_context(socket.socket()), asyncio.get_running_loop()
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await loop.sock_connect(sock, ("127.0.0.1", gateway.port))
        await loop.sock_sendall(sock, data)
        return sock

    with contextlib.ExitStack() as stack:
        yield connect


@pytest.fixture
def sixteen_connections(monkeypatch):
    monkeypatch.setattr(descriptors, "descriptor_limit", lambda: 64)
    monkeypatch.setattr(descriptors.Descriptors, "for_clients", lambda _: 16)


def is_open(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\x01"


async def until_slow(line):
    await until(lambda: line and line.longest(clients.SLOW_SECONDS))


@pytest.mark.parametrize("sent", [b"", LIVEZ, LIVEZ[:9], post(chat())[:-5]], ids=range(4))
async def test_the_longest_idle_is_closed_first(sixteen_connections, rig, engine, connect, sent):
    gateway, _ = await rig.peers(2, engine)
    [link] = gateway.inner.peers.links.values()
    engine.holds()
    answered = gateway.later()
    await until(lambda: engine.seen)
    first = await connect(gateway, sent)
    await until(lambda: gateway.inner.clients.idle.longest(clients.IDLE_SECONDS))
    later = [await connect(gateway, sent) for _ in range(20)]
    assert b" 200 " in await gateway.raw(b"GET /livez HTTP/1.0\r\n\r\n")
    assert not is_open(first) and is_open(later[-1]) and not link.closed.is_set()
    engine.seen[0].send(whole())
    assert (await answered).status == 200


async def test_probes_get_through_when_all_are_busy(sixteen_connections, rig, engine, connect):
    gateway = await rig.gateway(engine)
    engine.holds()
    for count in range(15):
        await connect(gateway, post(chat()))
        await until(lambda count=count: len(engine.seen) > count)
    assert b"ulimit" in await gateway.raw(post(chat(), b"Connection: close\r\n"))
    assert b" 200 " in await gateway.raw(b"GET /livez HTTP/1.0\r\n\r\n")


async def test_idle_connections_to_one_engine_make_room_for_another(rig, engine, monkeypatch):
    monkeypatch.setattr(descriptors, "share_out", lambda *_: (100, 2))
    gateway = await rig.gateway(
        engine, await rig.upstream(models=["a"]), await rig.upstream(models=["b"])
    )
    for model in "mab":
        assert (await gateway.post(chat(model=model))).status == 200
    assert sum(len(one.pool.idle) for one in gateway.inner.catalog.endpoints.values()) == 2


async def test_accepting_goes_on_after_it_has_failed(gateway, monkeypatch):
    accept, errors = socket.socket.accept, [errno.EMFILE, errno.ENOBUFS]

    def fail_at_first(sock):
        if errors and sock.getsockname()[1] == gateway.port:
            raise OSError(errors.pop(), "none left")
        return accept(sock)

    monkeypatch.setattr(socket.socket, "accept", fail_at_first)
    assert (await gateway.post()).status == 200 and not errors


async def test_a_connection_may_wait_long_for_its_first_request(rig, engine, connect):
    gateway = await rig.gateway(engine, send_seconds=0.05)
    silent = await connect(gateway, b"")
    assert b" 408 " in await gateway.raw(LIVEZ[:9])
    assert is_open(silent)


async def test_a_slow_reader_gives_way_so_that_another_keeps_its_retry(rig, engine, connect):
    other = await rig.upstream()
    gateway = await rig.gateway(engine, other, buffered_bytes=3_000_000)
    deaths = [1]

    async def answer(seen):
        if b"slow" not in seen.body and deaths and deaths.pop():
            seen.send(whole(LARGE)[:-9])
            return seen.writer.close()
        seen.send(whole(LARGE))

    engine.answer = other.answer = answer
    slow = await connect(gateway, post(chat("slow")))
    await until_slow(gateway.inner.clients.readers)
    assert gateway.inner.buffers[ANSWERS] >= len(LARGE)
    await until(lambda: not any(one.has_read_more() for one in gateway.inner.clients.readers))
    assert (await gateway.post()).body == LARGE
    assert not deaths and not is_open(slow)


@pytest.mark.parametrize(
    "sent",
    [whole(LARGE * 3), STREAM_HEAD + chunk(event("x" * 60_000)) * 100 + chunk(DONE) + END],
    ids=["whole", "stream"],
)
@pytest.mark.parametrize("limit", [1_000_000, 100_000_000])
async def test_a_slow_reader_does_not_keep_others_waiting(rig, engine, connect, sent, limit):
    gateway = await rig.gateway(engine, max_requests=1, buffered_bytes=limit)

    @engine.answers
    async def answer(seen):
        seen.send(sent if b"slow" in seen.body else whole())

    slow = await connect(gateway, post(chat("slow")))
    await until_slow(gateway.inner.clients.readers)
    await until(lambda: gateway.load)
    request = gateway.later()
    await until(request.done)
    assert request.result().status == 200 and gateway.inner.buffers[ANSWERS] <= limit
    assert limit < len(sent) or is_open(slow)


async def test_an_unread_answer_is_dropped_after_its_request_has_ended(rig, engine, connect):
    gateway = await rig.gateway(engine, read_seconds=0.2)

    @engine.answers
    async def answer(seen):
        seen.send(whole(LARGE))

    slow = await connect(gateway, post(chat(), b"Connection: close\r\n"))
    await until(lambda: engine.seen and not is_open(slow) and gateway.is_idle())


async def test_pipelined_requests_count_and_wait_for_the_reader(gateway, engine, connect):
    @engine.answers
    async def answer(seen):
        seen.send(whole(LARGE))

    await connect(gateway, post(chat("x" * 1000)) * 10)
    await until_slow(gateway.inner.clients.readers)
    assert len(engine.seen) == 1
    assert gateway.inner.buffers[CONNECTIONS] > connection.CONNECTION_BYTES + 9000


async def test_heads_count_and_the_longest_idle_gives_way(rig, engine, connect, monkeypatch):
    monkeypatch.setattr(connection, "LEAST_CONNECTION_BYTES", 0)
    gateway = await rig.gateway(engine, buffered_bytes=1_000_000)
    head = LIVEZ[:-2] + b"a: b\r\n" * 2000
    first = await connect(gateway, head)
    await until(lambda: gateway.inner.clients.idle.longest(clients.IDLE_SECONDS))
    second = await connect(gateway, head)
    await until(lambda: not is_open(first))
    assert is_open(second)


async def test_half_events_and_transcripts_count(gateway, engine, connect):
    engine.holds()
    await connect(gateway, post(chat(stream=True)))
    [seen], buffers = await until(lambda: engine.seen), gateway.inner.buffers
    seen.send(STREAM_HEAD + chunk(event("a")))
    body = await until(lambda: buffers[KEPT])
    seen.send(chunk(event("b" * 5000) + b"data: " + b"x" * 500_000))
    await until(lambda: buffers[KEPT] > body and buffers[ANSWERS] > 500_000)


async def test_a_stalled_upload_gives_way(rig, engine, connect):
    gateway = await rig.gateway(engine, buffered_bytes=1_000_000)
    body = json.dumps(chat("x" * 900_000)).encode()
    stalled = await connect(gateway, post(body)[:-9])
    await until(lambda: gateway.inner.buffers[ARRIVING] > 900_000)
    await until_slow(gateway.inner.clients.senders)
    assert (await gateway.post(body)).status == 200
    assert b" 429 " in await asyncio.get_running_loop().sock_recv(stalled, 100)


@pytest.mark.parametrize("key", [b"wrong", b"right"])
async def test_a_refused_body_is_not_unpacked_any_further(rig, engine, connect, key):
    gateway = await rig.gateway(engine, env={"WARMGATE_API_KEYS": "right"}, body_bytes=1000)
    headers = b"Content-Encoding: gzip\r\nx-api-key: %b\r\n" % key
    sock = await connect(gateway, post(gzip.compress(bytes(20_000_000), 1), headers))
    await until(lambda: not is_open(sock))
    [client] = gateway.inner.clients.open
    assert client._payload.total_bytes < 2_000_000
    assert sock.recv(12) in (b"HTTP/1.1 401", b"HTTP/1.1 413")


async def test_tiny_items_are_read_by_a_helper_of_their_own(gateway, engine, monkeypatch):
    monkeypatch.delattr(read, "summarize")
    reader, body = gateway.inner.pipeline.reader, b'{"messages":[%b0]}' % (b"0," * 400_000)
    assert (await gateway.post(body)).status == 200 and engine.seen[0].body == body
    monkeypatch.delattr(reader._dense, "_waiting")
    assert (await gateway.post(io.BytesIO(json.dumps(chat("x, " * 9 + "x" * 2**20)).encode()))).ok
    monkeypatch.undo()


def summarize_many(text, encoding="utf-8"):
    body = text.replace("MANY", "0," * 600_000 + "0").encode(encoding)
    return summary.summarize(FORWARDED["/v1/responses"], body, summary.ReadOptions(b"", 0, 5))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("other", ["1", "[NaN, -Infinity]", '"\\ud83d"', '"[[[[[[\\"\\\\"'])
def test_very_many_values_are_not_parsed(other, encoding, monkeypatch):
    monkeypatch.delattr(summary, "parse_json")
    found = summarize_many(f'{{"input":[MANY],"x":{other},"model":"m","stream":true}}', encoding)
    assert (found.model, found.streamed, len(found.prompt.hashes)) == ("m", True, 1)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[MANY]", "invalid_json"),
        ('{"input":[MANY]', "invalid_json"),
        ('{"model":[MANY]}', "invalid_type"),
        ('{"input":[MANY],"background":true}', "not_supported"),
        ('{"input":[MANY,{"type": "item_reference"}]}', "not_supported"),
        ('{"input":[MANY,[[[[]]]]]}', "nesting_exceeded"),
        ('{"input":[MANY,%s]}' % ("[" * 99_999 + "]" * 99_999), "nesting_exceeded"),
    ],
    ids=range(7),
)
def test_they_are_refused_as_fewer_would_be(text, code):
    with pytest.raises(Refusal) as raised:
        summarize_many(text)
    assert raised.value.code == code


TEXT = st.text('[]{}"\\,a', max_size=4)


@given(
    st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=9)
)
def test_the_depth_is_found_without_parsing(value):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skim, "_SLICE_BYTES", 3)
        assert skim.depth_of(json.dumps({"a": value}).encode()) == 1 + depth(value)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\r\n',
        ),
        ("application/x-www-form-urlencoded", b"a=1&"),
    ],
)
def test_a_form_of_very_many_parts_is_refused(kind, part):
    with pytest.raises(Refusal, match="at most 2000 parts"):
        summary.summarize(
            FORWARDED["/v1/audio/translations"],
            part * 3000,
            summary.ReadOptions(kind.encode(), 0, 5),
        )


async def test_a_stream_of_very_many_values_is_not_parsed_to_resume_it(gateway, engine):
    @engine.answers
    async def die(seen):
        seen.send(STREAM_HEAD + chunk(event("a")))
        seen.writer.close()

    reply = await gateway.post(chat(stream=True, metadata=[0] * 300_000))
    assert b"the request is too large" in reply.body


async def test_the_gateways_own_pause_is_not_the_clients_slowness(rig, engine, connect):
    gateway = await rig.gateway(engine, send_seconds=1.5)
    request, loop = post(chat("x" * 600_000)), asyncio.get_running_loop()
    sock = await connect(gateway, request[:200])
    await until(lambda: gateway.inner.pipeline.running)
    time.sleep(1.6)
    await loop.sock_sendall(sock, request[200:])
    assert b" 200 " in await loop.sock_recv(sock, 100)
