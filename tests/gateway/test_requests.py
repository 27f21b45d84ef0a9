"""What a client sends is what the engine gets."""

import asyncio
import gzip
import io
import json
import socket
import zlib

import aiohttp
import brotli
import pytest

from tests.support.gateways import CHAT, chat
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event
from tests.support.waiting import until
from warmgate.gateway.request import read
from warmgate.gateway.routes import FORWARDED

HI = b'"messages":[{"role":"user","content":"hi"}]'
BODY = b'{"model":"m",%b}' % HI


def head(*lines, version=b"1.1", target=b"/v1/chat/completions", host=b"Host: x\r\n"):
    extra = b"".join(line + b"\r\n" for line in lines)
    return b"POST %b HTTP/%b\r\n%bContent-Type: application/json\r\n%b\r\n" % (
        (target, version, host, extra)
    )


LENGTH, CLOSE = b"Content-Length: %d" % len(BODY), b"Connection: close"


@pytest.mark.parametrize(
    "body",
    [
        b'{ "top_k" : 5,\n"model":"m", "tomorrow":{"a":[1.0, 1e3]}, %b}' % HI,
        b'{"model":"m","tools":[{"type":"function","function":{"name":"f"}}],%b}' % HI,
        b'{"model":"m","messages":[{"role":"assistant","content":null,"tool_calls":[{"id":"1"}]},'
        b'{"role":"critic","content":[{"type":"text","text":"a"},{"type":"image_url"}]}]}',
        b'{"model":"m","seed":18446744073709551617,%b}' % HI,
        b'{"model":"m","tools":[{"maximum":18446744073709551617000}],%b}' % HI,
        b'{"model":"m","messages":[{"role":"user","content":"\\ud83d"}],"tools":["\\ud83d"]}',
        b'{"model":"m","temperature":NaN,"logit_bias":{"1":-Infinity},"x":1e999,%b}' % HI,
        b'{"model":"other","model":"m",%b}' % HI,
        b'{"\\u006dodel":"\\u006d",%b}' % HI,
        b"\xef\xbb\xbf" + BODY,
        BODY.decode().encode("utf-16"),
        b"{%b}" % HI,
        b'{"model":null,%b}' % HI,
        b'{"model":"m","prompt":"text"}',
        b'{"model":"m","prompt":["a","b"]}',
        b'{"model":"m","prompt":[1,2,3]}',
        b'{"model":"m","prompt":[[1,2],[3]]}',
        b'{"model":"m","prompt":[-1,99999999999,1.5]}',
        b'{"model":"m","messages":"wrong"}',
        b'{"model":"m","messages":[1,null,[],{"role":{},"content":{"type":[]}}]}',
    ],
)
async def test_the_engine_gets_the_same_bytes(gateway, engine, body):
    assert (await gateway.post(body)).status == 200
    assert engine.seen[0].body == body


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"3", b"null", b"\xff\x00\xfe", b'{"model":[1]}']
)
async def test_json_of_the_wrong_shape_is_a_400(gateway, engine, body):
    reply = await gateway.post(body)
    assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")
    assert not engine.seen


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("GZIP", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("br", brotli.compress),
        ("identity", bytes),
    ],
)
async def test_a_packed_body_reaches_the_engine_unpacked(gateway, engine, encoding, pack):
    assert (await gateway.post(pack(BODY), headers={"Content-Encoding": encoding})).status == 200
    assert engine.seen[0].body == BODY
    assert "Content-Encoding" not in engine.seen[0].headers


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [("gzip", BODY, 400), ("gzip", gzip.compress(BODY)[:-20], 400), ("rot13", BODY, 415)],
    ids=["not-packed", "cut-short", "unknown"],  # Packed bytes hold the time, so they name no test.
)
async def test_a_body_that_cannot_be_unpacked_is_a_4xx(gateway, encoding, body, status):
    assert (await gateway.post(body, headers={"Content-Encoding": encoding})).status == status


async def test_a_large_image_is_parsed_off_the_event_loop(gateway, engine, monkeypatch):
    monkeypatch.delattr(read, "summarize")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 20_000_000}}
    body = json.dumps(chat([image])).encode()
    assert (await gateway.post(io.BytesIO(body))).status == 200
    assert engine.seen[0].body == body
    assert (await gateway.post(io.BytesIO(body[:-1]))).error["code"] == "invalid_json"
    assert (await gateway.post(io.BytesIO(body.replace(b'"m"', b'"\\ud83d"')))).status == 404


@pytest.mark.parametrize(
    "request_bytes",
    [
        head(b"Transfer-Encoding: chunked", CLOSE) + chunk(BODY[:5]) + chunk(BODY[5:]) + END,
        head(b"Transfer-Encoding: Chunked", CLOSE)
        + b"%x;a=b\r\n%b\r\n0\r\nT: 1\r\n\r\n" % (len(BODY), BODY),
        head(LENGTH, version=b"1.0", host=b"") + BODY,
        head(LENGTH, CLOSE, host=b"") + BODY,
        head(LENGTH, CLOSE, target=b"http://gateway/v1/chat/completions") + BODY,
        head(LENGTH, CLOSE, target=b"/v1/chat/completions/") + BODY,
        head(LENGTH, CLOSE, target=b"/v1/chat/%63ompletions") + BODY,
        head(LENGTH, CLOSE, b"Cookie: " + b"c" * 30_000) + BODY,
        head(LENGTH, CLOSE, *[b"X-%d: 1" % n for n in range(300)]) + BODY,
        head(LENGTH, CLOSE, b"X-Name: \xe9\xff", b"X-Empty:", b"x-request-id: \xe9") + BODY,
        head(LENGTH, CLOSE, b"Content-Type: application/json") + BODY,
        head(LENGTH, CLOSE, b"User-Agent: a", b"User-Agent: b") + BODY,
        head(LENGTH, b"Connection: Upgrade, HTTP2-Settings, close", b"Upgrade: h2c") + BODY,
        b"\r\n" + head(LENGTH, CLOSE) + BODY,
    ],
    ids=range(14),
)
async def test_every_usual_framing_works(gateway, engine, request_bytes):
    assert (await gateway.raw(request_bytes)).startswith(b"HTTP/1.1 200")
    assert (engine.seen[0].target, engine.seen[0].body) == (CHAT, BODY)


@pytest.mark.parametrize(
    "request_bytes",
    [
        head(LENGTH, b"Transfer-Encoding: chunked") + chunk(BODY) + END,
        head(LENGTH, b"Content-Length: 1") + BODY,
        head(b"Content-Length: -1") + BODY,
        head(b"Transfer-Encoding: chunked") + b"zz\r\n" + BODY,
        head(LENGTH, b"X: a\nInjected: b") + BODY,
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
    ],
    ids=range(6),
)
async def test_ambiguous_framing_is_refused_in_openais_shape(gateway, engine, request_bytes):
    status_line, _, body = (await gateway.raw(request_bytes)).partition(b"\r\n\r\n")
    assert b" 400 " in status_line and json.loads(body)["error"]["message"]
    assert not engine.seen


async def test_a_broken_chunk_that_comes_late_is_answered(gateway):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(head(b"Transfer-Encoding: chunked") + chunk(BODY[:5]))
    await until(lambda: gateway.inner.pipeline.running)
    writer.write(b"zz\r\n")
    assert b" 400 " in await asyncio.wait_for(reader.readline(), 10)
    writer.close()


async def test_expect_100_continue(gateway, engine):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(head(LENGTH, CLOSE, b"Expect: 100-continue"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(BODY)
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    assert "Expect" not in engine.seen[0].headers
    writer.close()


async def test_pipelined_requests_are_answered_in_order(gateway):
    requests = [head(LENGTH, b"x-request-id: r%d" % n) + BODY for n in range(3)]
    answer = await gateway.raw(b"".join(requests) + b"GET /livez HTTP/1.0\r\n\r\n")
    assert [line[-2:] for line in answer.split(b"\r\n") if b"request-id: r" in line] == [
        b"r0",
        b"r1",
        b"r2",
    ]


async def test_a_stream_to_an_http_10_client_is_not_chunked(gateway, engine):
    @engine.answers
    async def stream(seen):
        seen.send(STREAM_HEAD + chunk(event("a")) + chunk(DONE) + END)

    answer = await gateway.raw(head(LENGTH, b"Connection: keep-alive", version=b"1.0") + BODY)
    assert answer.endswith(b"Connection: close\r\n\r\n" + event("a") + DONE)


async def test_which_headers_reach_the_engine(gateway, engine):
    passed = {"traceparent": "00-1-2-01", "tracestate": "a=b", "x-request-id": "mine", "X-New": "1"}
    dropped = {"Authorization": "Bearer k", "x-api-key": "k", "TE": "trailers", "X-Hop": "1"}
    dropped |= {"Connection": "keep-alive, X-Hop", "Proxy-Authorization": "p", "Keep-Alive": "5"}
    reply = await gateway.post(path=f"{CHAT}?beta=true&a=%20", headers=passed | dropped)
    seen = engine.seen[0]
    assert seen.target == f"{CHAT}?beta=true&a=%20"
    assert {name: seen.headers.get(name) for name in passed} == passed
    assert not any(name in seen.headers for name in dropped)
    assert (reply.headers["x-request-id"], reply.headers["x-warmgate-replica"]) == (
        "mine",
        engine.id,
    )


async def test_a_request_without_an_id_gets_one(gateway, engine):
    ids = [(await gateway.post()).headers["x-request-id"] for _ in range(2)]
    assert ids == [seen.headers["x-request-id"] for seen in engine.seen] and ids[0] != ids[1]


async def test_every_listed_route_is_forwarded(gateway, engine):
    paths = [path for path, route in FORWARDED.items() if not route.upload]
    for path in paths:
        assert (await gateway.post(path=path)).status == 200
    assert [seen.target for seen in engine.seen] == paths


@pytest.mark.parametrize("size", [10, 3_000_000])
async def test_an_upload_is_routed_by_its_model_field(rig, engine, size):
    whisper = await rig.upstream(models=["whisper"])
    gateway = await rig.gateway(engine, whisper)
    sound = b'Content-Disposition: form-data; name="model"\r\n\r\nm\r\n' + bytes(size)
    form = aiohttp.FormData()
    form.add_field("file", io.BytesIO(sound), filename='name="model"')
    form.add_field("model", "whisper")
    assert (await gateway.get("/v1/audio/transcriptions", "POST", data=form)).status == 200
    assert sound in whisper.seen[0].body
    assert (await gateway.post(path="/v1/audio/translations")).error["code"] == "invalid_form"


@pytest.mark.parametrize(
    "path",
    [
        *("/sleep", "/reset_prefix_cache", "/collective_rpc", "/v1/load_lora_adapter"),
        *("/invocations", "/v1/chat/completions/../../../sleep", "/v1/completions%2f..%2fsleep"),
        *("/v1/chat/completions;/sleep", "/v1/models/../../sleep", "//sleep"),
    ],
)
async def test_other_routes_are_not_forwarded(gateway, engine, path):
    answer = await gateway.raw(head(LENGTH, CLOSE, target=path.encode()) + BODY)
    assert answer.startswith((b"HTTP/1.1 404", b"HTTP/1.1 405")) and not engine.seen


async def test_stored_responses_and_realtime_are_not_supported(gateway, engine):
    replies = [
        await gateway.get("/v1/responses/resp_1"),
        await gateway.post(path="/v1/responses/resp_1/cancel"),
        await gateway.post({"previous_response_id": "resp_1"}, "/v1/responses"),
        await gateway.post({"background": True}, "/v1/responses"),
        await gateway.get(
            "/v1/realtime", headers={"Upgrade": "websocket", "Connection": "Upgrade"}
        ),
    ]
    assert all(r.status == 400 and "not supported" in r.error["message"] for r in replies)
    assert not engine.seen


async def test_a_python_built_against_old_kernel_headers_serves(rig, engine, monkeypatch):
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)  # as in Conda's
    [gateway] = await rig.peers(1, engine)
    assert (await gateway.post()).status == 200
