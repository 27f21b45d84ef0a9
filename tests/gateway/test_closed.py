"""Keys, the cluster token, limits and CORS."""

import asyncio
import gzip
import io
import json
import logging
import ssl

import anthropic
import pytest
import trustme

from tests.support.gateways import TOKEN, chat
from tests.support.upstreams import STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.engine.config.file_watch import Poller
from warmgate.gateway.routes import FORWARDED
from warmgate.gateway.tenants.keys import Keys, KeysError
from warmgate.gateway.upstream.pool import tls_context

KEYS = {"WARMGATE_API_KEYS": "key-one, key-two"}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_every_route_but_the_probes_needs_a_key(rig, engine):
    gateway = await rig.gateway(engine, env=KEYS | TOKEN)
    for headers in ({}, bearer("key-on"), bearer(""), bearer("cluster-secret"), bearer("é")):
        for path in FORWARDED:
            assert (await gateway.post(path=path, headers=headers)).status == 401
        for path in ("/v1/models", "/v1/models/m", "/unknown"):
            assert (await gateway.get(path, headers=headers)).status == 401
    assert not engine.seen
    for path in ("/livez", "/readyz", "/health", "/metrics"):
        assert (await gateway.get(path)).status == (await gateway.get(path, "HEAD")).status == 200
    for headers in (
        bearer("key-one"),
        {"Authorization": "bearer  key-two"},
        {"x-api-key": "key-two"},
    ):
        assert (await gateway.post(headers=headers)).status == 200
    with pytest.raises(anthropic.AuthenticationError):
        await anthropic.AsyncAnthropic(base_url=gateway.url, api_key="x").messages.create(
            **chat(max_tokens=1)
        )


@pytest.mark.parametrize("env", [KEYS | TOKEN, KEYS, {}])
async def test_a_clients_key_does_not_open_the_peer_route(rig, engine, env):
    gateway = await rig.gateway(engine, env=env)
    for headers in (bearer("key-one"), bearer(""), {}):
        reply = await gateway.get("/warmgate/peer", headers=headers)
        assert (reply.status, reply.error["code"]) == (401, "invalid_cluster_token")


async def test_keys_in_a_file_are_rotated_without_a_restart(rig, engine, tmp_path, caplog):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbfold\r\n# a comment\r\n")
    gateway = await rig.gateway(
        engine, env={"WARMGATE_API_KEYS_FILE": str(file), "WARMGATE_CLUSTER_TOKEN": "ours"}
    )

    async def opens(key):
        return (await gateway.post(headers=bearer(key))).status == 200

    async def is_refused(key):
        return not await opens(key)

    assert await opens("old") and not await opens("# a comment")
    file.write_text("new\nours\n")
    await until(lambda: opens("new"))
    assert not await opens("old") and not await opens("ours")
    file.unlink()
    await until(lambda: "stay valid" in caplog.text)
    assert await opens("new")
    file.write_text("")
    await until(lambda: is_refused("new"))
    assert not await opens("")


def test_what_is_refused_at_the_start(tmp_path):
    for host in ("0.0.0.0", "::", "192.0.2.1", "example.test", ""):
        with pytest.raises(KeysError, match="--no-auth"):
            Keys({"WARMGATE_API_KEYS": " , "}, Poller).check_exposure(host, no_auth=False)
        Keys({}, Poller).check_exposure(host, no_auth=True)
        Keys(KEYS, Poller).check_exposure(host, no_auth=False)
    with pytest.raises(KeysError, match="cannot be read"):
        Keys({"WARMGATE_API_KEYS_FILE": str(tmp_path / "none")}, Poller)
    with pytest.raises(KeysError, match="token of its own"):
        Keys(KEYS | {"WARMGATE_CLUSTER_TOKEN": "key-two"}, Poller)


async def test_the_body_limit_counts_unpacked_bytes(rig, engine):
    gateway = await rig.gateway(engine, body_bytes=100_000)

    async def in_chunks():
        for _ in range(200):
            yield b" " * 1000

    replies = [
        await gateway.post(chat("x" * 100_000)),
        await gateway.post(io.BytesIO(bytes(5_000_000))),
        await gateway.post(in_chunks()),
        await gateway.post(gzip.compress(bytes(50_000_000)), headers={"Content-Encoding": "gzip"}),
    ]
    assert all(r.status == 413 and "body_bytes = 100000" in r.error["message"] for r in replies)
    assert (await gateway.post(chat("x" * 99_000))).status == 200


async def test_a_body_announced_as_too_large_is_refused_before_it_is_sent(gateway):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(POST + b"Content-Length: 9999999999\r\nExpect: 100-continue\r\n\r\n")
    assert b" 413 " in await reader.readline()
    writer.close()


@pytest.mark.parametrize(
    "sent",
    [
        POST + b"A: " + b"a" * 3000 + b"\r\n\r\n",
        POST + b"A: aaaaaaaaaaaaaaaaaaaa\r\n" * 100 + b"Connection: close\r\n\r\n",
        POST + b"A: aaaaaaaaaaaaaaaaaaaa\r\n" * 100,
        b"GET /" + b"a" * 3000 + b" HTTP/1.1\r\n\r\n",
    ],
    ids=["one", "many", "unfinished", "url"],
)
async def test_the_header_limit(rig, engine, sent):
    answer = await (await rig.gateway(engine, header_bytes=2000)).raw(sent)
    assert b" 431 " in answer and b"header_bytes = 2000" in answer


@pytest.mark.parametrize("sent", [POST, POST + b"Content-Length: 9\r\n\r\n{"], ids=["head", "body"])
async def test_the_time_to_send_a_request(rig, engine, sent):
    gateway = await rig.gateway(engine, send_seconds=0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(sent)
    assert b" 408 " in await reader.readuntil(b"send_seconds = 0.2")
    writer.close()


async def test_that_time_does_not_limit_the_answer(rig, engine):
    gateway = await rig.gateway(engine, send_seconds=0.3)
    engine.holds()
    request = gateway.later()
    [seen] = await until(lambda: engine.seen)
    assert b" 408 " in await gateway.raw(POST)  # of a request that began later
    seen.send(whole())
    assert (await request).status == 200


async def test_a_client_that_never_reads_is_dropped(rig, engine):
    gateway = await rig.gateway(engine, read_seconds=0.2)

    @engine.answers
    async def flood(seen):
        seen.send(STREAM_HEAD + chunk(event("x" * 60_000)) * 1000)

    async with gateway.open():
        await until(lambda: gateway.metric("requests_total", outcome="abandoned"))


async def test_cors_is_off_unless_asked_for(rig, engine):
    @engine.answers
    async def allow_all(seen):
        seen.send(whole(headers=b"Access-Control-Allow-Origin: *\r\n"))

    origin = {"Origin": "https://app.test"}
    preflight = origin | {"Access-Control-Request-Method": "POST"}
    closed = await rig.gateway(engine)
    assert "Access-Control-Allow-Origin" not in (await closed.post(headers=origin)).headers
    assert (await closed.get("/v1/completions", "OPTIONS", headers=preflight)).status == 403
    gateway = await rig.gateway(engine, env=KEYS, settings={"cors_origins": ("https://app.test",)})
    asking = preflight | {"Access-Control-Request-Headers": "authorization"}
    replies = [
        await gateway.get("/v1/completions", "OPTIONS", headers=asking),
        await gateway.post(headers=origin | bearer("key-one")),
        await gateway.post(headers=origin),
    ]
    assert [reply.status for reply in replies] == [204, 200, 401]
    assert all(
        r.headers.getall("Access-Control-Allow-Origin") == ["https://app.test"] for r in replies
    )
    assert replies[0].headers["Access-Control-Allow-Headers"] == "authorization"
    other = await gateway.post(headers={"Origin": "https://other.test"} | bearer("key-one"))
    assert "Access-Control-Allow-Origin" not in other.headers


async def test_an_https_upstream_with_a_key_of_its_own(rig, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    engine = await rig.upstream(ssl=context, key="theirs")
    url = f"https://localhost:{engine.port}/prefix/v1"

    async def says(gateway, text):
        return text in (await gateway.post()).error["message"]

    untrusting = await rig.gateway(url, upstream_keys=["theirs"], wait=False)
    await until(lambda: says(untrusting, "certificate"))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    tls_context.cache_clear()
    keyless = await rig.gateway(url, env=TOKEN, wait=False)
    await until(lambda: says(keyless, "WARMGATE_UPSTREAM_KEYS"))
    gateway = await rig.gateway(url, upstream_keys=["theirs"])
    assert (await gateway.post(headers=bearer("mine"))).status == 200
    [seen] = engine.seen
    assert (seen.target, seen.headers["Host"]) == (
        "/prefix/v1/chat/completions",
        f"localhost:{engine.port}",
    )
    tls_context.cache_clear()


async def test_no_secret_and_no_prompt_is_logged_or_counted(rig, engine, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    file = tmp_path / "access.jsonl"
    gateway = await rig.gateway(engine, env=KEYS, settings={"access_log": str(file)})
    await gateway.post(chat("PRIVATE"), "/v1/chat/completions?PRIVATE", bearer("key-one"))
    await gateway.post(chat(model="PRIVATE"), headers=bearer("key-one"))
    await gateway.post(b"PRIVATE", headers=bearer("key-one"))
    await gateway.post(headers=bearer("PRIVATE"))
    await gateway.get("/PRIVATE", headers=bearer("key-one"))
    await gateway.raw(POST + b"Authorization: Bearer key-one\0PRIVATE\r\n\r\n")
    await until(lambda: file.exists() and file.read_text().count("\n") == 4)
    everything = caplog.text + file.read_text() + (await gateway.get("/metrics")).body.decode()
    assert "PRIVATE" not in everything and "key-one" not in everything
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(line["status"], line["outcome"], line["replica"]) for line in lines] == [
        (200, "ok", engine.id),
        (404, "invalid", None),
        (400, "invalid", None),
        (401, "unauthorized", None),
    ]
