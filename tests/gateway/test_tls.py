"""TLS at the gateway."""

import asyncio
import ssl

import aiohttp
import pytest
import trustme

from tests.support.gateways import CHAT, chat
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.gateway.server import tls
from warmgate.routing.protocol.table import TlsFiles


def issue(files):
    """Writes a certificate of a new authority, and returns a context that trusts that."""
    pair = (authority := trustme.CA()).issue_cert("127.0.0.1")
    pair.private_key_pem.write_to_path(files.key)
    pair.cert_chain_pems[0].write_to_path(files.cert)
    authority.configure_trust(context := ssl.create_default_context())
    return context


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(tls, "_POLL_SECONDS", 0.02)
    return TlsFiles(str(tmp_path / "cert.pem"), str(tmp_path / "key.pem"))


def post(gateway, context, body=None):
    return gateway.session.post(
        f"https://127.0.0.1:{gateway.port}{CHAT}", json=body or chat(), ssl=context
    )


async def test_a_new_certificate_drops_no_stream_and_a_bad_one_is_not_taken(rig, engine, files):
    first = issue(files)
    gateway, _ = await rig.peers(2, engine, settings={"tls": files})
    certificate = gateway.inner.certificate
    engine.answer = lambda seen: asyncio.sleep(0, seen.send(STREAM_HEAD + chunk(event("a"))))
    async with post(gateway, first, chat(stream=True)) as stream:
        second = issue(files)
        engine.answer = lambda seen: asyncio.sleep(0, seen.send(whole()))

        async def is_taken():
            try:
                async with post(gateway, second) as reply:
                    return reply.ok
            except aiohttp.ClientConnectorCertificateError:
                return False

        await until(is_taken)
        trustme.CA().private_key_pem.write_to_path(files.key)
        await until(lambda: "is not the key of" in certificate.problem)
        assert await is_taken()
        engine.seen[0].send(chunk(event("b") + DONE) + END)
        assert await stream.read() == event("a") + event("b") + DONE


async def test_without_tls_only_probes_and_peers_are_answered(rig, engine, files):
    issue(files)
    gateway, _ = await rig.peers(2, engine, settings={"tls": files})
    assert (await gateway.get("/readyz")).ok and gateway.inner.peers.links
    replies = await gateway.post(), await gateway.get("/metrics")
    assert [reply.error["code"] for reply in replies] == ["https_required"] * 2 and not engine.seen


async def test_large_bodies_pass_both_ways_and_one_that_is_too_large_is_refused(rig, engine, files):
    context = issue(files)
    gateway = await rig.gateway(engine, settings={"tls": files}, body_bytes=2**23)
    engine.answer = lambda seen: asyncio.sleep(0, seen.send(whole(seen.body)))
    async with post(gateway, context, body := chat("x" * 2**22)) as reply:
        await until(lambda: gateway.inner.clients.readers or gateway.is_idle())
        assert await reply.json() == body
    async with post(gateway, context, chat("x" * 2**24)) as reply:
        assert reply.status == 413


async def test_without_its_certificate_it_is_not_ready_and_says_why(rig, engine, files):
    gateway = await rig.gateway(engine, settings={"tls": files})
    assert (await gateway.get("/readyz")).status == 503
    assert f"{files.cert} cannot be read" in gateway.inner.certificate.problem
    issue(files)
    await until(lambda: gateway.inner.own_routes.ready)
