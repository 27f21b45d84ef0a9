"""Several gateways, linked over real sockets."""

import asyncio
import contextlib
import json
import socket

import aiohttp
import msgspec
import pytest

from tests.support.gateways import TOKEN, chat
from tests.support.tenants import tenant
from tests.support.upstreams import whole
from tests.support.waiting import free_port, until
from warmgate.gateway.cluster import outbox, peer_link, peers, unknown_upstreams
from warmgate.routing.protocol.peer_messages import PEER_PROTOCOL, Began, decode_batch, encode_batch
from warmgate.routing.protocol.tenants import TenantLimits

SYSTEM = "A long system prompt. " * 400


@pytest.fixture
async def engines(rig):
    return [await rig.upstream() for _ in range(4)]


async def replica_for(gateway, body):
    return (await gateway.post(body)).headers["x-warmgate-replica"]


def blocks_known(gateway):
    return sum(len(replica.index) for replica in gateway.inner.router.replicas.values())


def agree(group):
    return len({(blocks_known(gateway), gateway.load) for gateway in group}) == 1


@contextlib.asynccontextmanager
async def false_peer(gateway, protocol=PEER_PROTOCOL):
    headers = {"Authorization": "Bearer cluster-secret"}
    url = gateway.url + peers.PEER_PATH
    async with gateway.session.ws_connect(url, protocols=[protocol], headers=headers) as link:
        await link.send_bytes(msgspec.msgpack.encode({"id": "false", "uptime": 0}))
        await link.receive_bytes()
        await until(lambda: "false" in gateway.inner.peers.links)
        yield link


async def test_chats_spread_and_each_returns_to_its_replica_through_any_gateway(rig, engines):
    group = await rig.peers(3, *engines)
    questions = [f"Question {n}. " * 100 for n in range(24)]
    for engine in engines:
        engine.holds()
    firsts = []
    for n, question in enumerate(questions):
        firsts.append(group[n % 3].later(chat(SYSTEM, question)))
        await until(lambda n=n: all(gateway.load == n + 1 for gateway in group))
    await until(lambda: sum(len(engine.seen) for engine in engines) == 24)
    assert all(len(engine.seen) >= 3 for engine in engines)
    for engine in engines:
        del engine.answer
        for seen in engine.seen:
            seen.send(whole())
    homes = [reply.headers["x-warmgate-replica"] for reply in await asyncio.gather(*firsts)]
    await until(lambda: agree(group))
    for n, (question, home) in enumerate(zip(questions, homes, strict=True)):
        assert await replica_for(group[(n + 1) % 3], chat(SYSTEM, question, "Yes.", "Why?")) == home


async def test_a_newcomer_gets_the_caches_and_the_load(rig, engines):
    [old] = await rig.peers(1, *engines, policy="round-robin")
    bodies = [chat(f"{n} " * 500) for n in range(8)]
    homes = [await replica_for(old, body) for body in bodies]
    engines[0].holds()
    running = old.later()
    await until(lambda: old.load)
    new = await rig.gateway(*engines, env=TOKEN, peers=[old.url])
    await until(lambda: agree([old, new]))
    running.cancel()
    del engines[0].answer
    assert [await replica_for(new, body) for body in bodies] == homes


async def test_cut_off_gateways_send_a_conversation_the_same_way(rig, engines):
    absent = [f"127.0.0.1:{free_port()}"]
    group = [await rig.gateway(*engines, env=TOKEN, peers=absent) for _ in range(2)]
    homes = set()
    for n in range(16):
        turn = [SYSTEM, f"Question {n}."]
        homes.add(home := await replica_for(group[0], chat(*turn)))
        assert await replica_for(group[1], chat(*turn, "Yes.", "Why?")) == home
    assert len(homes) > 1


async def test_peers_hear_hashes_and_no_text(rig, engine):
    [gateway] = await rig.peers(1, engine)
    async with false_peer(gateway) as link:
        await gateway.post(chat("a private question"))
        heard = []
        while not any(isinstance(m, Began) for frame in heard for m in decode_batch(frame)):
            heard.append(await link.receive_bytes())
    assert b"private" not in b"".join(heard)


async def test_another_version_or_token_is_turned_away_and_named(rig, engine, caplog):
    [gateway] = await rig.peers(1, engine)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
        async with false_peer(gateway, "warmgate.peer.v0"):
            pass
    await rig.gateway(engine, env={"WARMGATE_CLUSTER_TOKEN": "other"}, peers=[gateway.url])
    await until(lambda: "does not accept our WARMGATE_CLUSTER_TOKEN" in caplog.text)


@pytest.mark.parametrize("end", ["silence", "rubbish"])
async def test_a_lost_peers_load_expires_and_the_queue_moves(rig, engine, end, monkeypatch):
    monkeypatch.setattr(peers, "SILENCE_SECONDS", 1)
    [gateway] = await rig.peers(1, engine, max_requests=1)
    async with false_peer(gateway) as link:
        await link.send_bytes(encode_batch([Began(1, engine.url, [1], [9], 0, True)]))
        await until(lambda: gateway.load)
        if end == "rubbish":
            await link.send_bytes(b"\xc1")
        assert (await gateway.post()).status == 200
        assert not gateway.inner.peers.links


async def test_a_peer_that_does_not_read_is_dropped_and_delays_nobody(rig, engine, monkeypatch):
    monkeypatch.setattr(peers, "SILENCE_SECONDS", 600)
    monkeypatch.setattr(peer_link, "MAX_BACKLOG_BYTES", 50_000)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    gateway = await rig.gateway(engine, env=TOKEN, listener=listener)
    async with false_peer(gateway):
        for n in range(2000):
            assert (await gateway.post(chat(str(n), *"a" * 2000))).status == 200
            if not gateway.inner.peers.links:
                break
        assert not gateway.inner.peers.links


async def test_max_requests_counts_all_gateways_and_a_release_wakes_another(rig, engine):
    first, second = await rig.peers(2, engine, max_requests=2)
    engine.holds()
    running = [first.later(), first.later()]
    await until(lambda: second.load == 2)
    waiting = second.later()
    await until(lambda: second.queued)
    for n in range(3):
        await until(lambda n=n: len(engine.seen) > n)
        engine.seen[n].send(whole())
    assert {reply.status for reply in await asyncio.gather(waiting, *running)} == {200}


async def test_the_overshoot_is_bounded_by_what_others_admit_in_one_batch(rig, engine, monkeypatch):
    """With a batch that never ends, each gateway may fill the room that it last knew of."""
    group = await rig.peers(3, engine, max_requests=5)
    engine.holds()
    requests = [group[0].later() for _ in range(3)]
    await until(lambda: all(gateway.load == 3 for gateway in group))
    monkeypatch.setattr(outbox, "next_batch_due", lambda due, now: now + 600)
    requests += [gateway.later() for gateway in group for _ in range(10)]
    await until(lambda: len(engine.seen) + sum(gateway.queued for gateway in group) == 33)
    assert 5 <= len(engine.seen) <= 5 + (3 - 1) * 2
    for request in requests:
        request.cancel()
    for gateway in group:
        await gateway.stop()


async def test_a_busy_gateway_does_not_starve_anothers_queue(rig, engine):
    busy, quiet = await rig.peers(2, engine, max_requests=1)

    @engine.answers
    async def slowly(seen):
        await asyncio.sleep(0.005)
        seen.send(whole())

    async def flood():
        for _ in range(1000):
            await busy.post()

    floods = [asyncio.create_task(flood()) for _ in range(4)]
    await until(lambda: busy.queued >= 2 and quiet.load)
    assert (await quiet.post()).status == 200
    assert not any(task.done() for task in floods)
    for task in floods:
        task.cancel()


async def test_one_decision_is_explained(rig, engines):
    gateway = await rig.gateway(*engines)
    home = await replica_for(gateway, chat(SYSTEM, "a"))
    reply = await gateway.post(chat(SYSTEM, "b"), headers={"x-warmgate-explain": "1"})
    decision = json.loads(reply.headers["x-warmgate-decision"])
    assert decision["chosen"] == home == decision["candidates"][0]["id"]
    assert [row["cached_tokens"] for row in decision["candidates"]] == [len(SYSTEM) // 4, 0, 0, 0]


async def test_a_link_outlasts_the_limits_on_requests(rig, engine):
    limits = {"env": TOKEN, "header_bytes": 2000, "send_seconds": 0.1}
    group = [await rig.gateway(engine, **limits)]
    group.append(await rig.gateway(engine, peers=[group[0].url], **limits))
    await until(lambda: all(gateway.inner.peers.links for gateway in group))
    links = [list(gateway.inner.peers.links.values()) for gateway in group]
    for n in range(300):
        await group[n % 2].post(chat(str(n), *"a" * 40))
    await until(lambda: agree(group) and not group[0].load)
    assert [list(gateway.inner.peers.links.values()) for gateway in group] == links
    assert not await group[0].metric("requests_total", outcome="invalid")


async def test_an_upstream_that_only_a_peer_keeps_using_is_named(rig, engine, caplog, monkeypatch):
    monkeypatch.setattr(unknown_upstreams, "SETTLE_SECONDS", 0.3)
    [gateway] = await rig.peers(1, engine)
    async with false_peer(gateway) as link:

        async def is_named():
            await link.send_bytes(encode_batch([Began(1, "http://alias:1", [1], [9], 0, False)]))
            return "http://alias:1, which is no upstream here" in caplog.text

        assert not await is_named()
        await until(is_named)


async def test_a_greeting_may_be_larger_than_the_backlog(rig, engine, monkeypatch):
    monkeypatch.setattr(peer_link, "MAX_BACKLOG_BYTES", 2000)
    tenants = [tenant("a", limits=TenantLimits(concurrent_requests=40))]
    [first] = await rig.peers(1, engine, tenants=tenants)
    engine.holds()
    key = {"Authorization": "Bearer sk-a"}
    running = [first.later(chat(str(n), *"a" * 100), headers=key) for n in range(40)]
    await until(lambda: len(engine.seen) == 40)
    second = await rig.gateway(engine, env=TOKEN, peers=[first.url], tenants=tenants)
    await until(lambda: second.load == 40)
    assert (await second.post(headers=key)).status == 429
    for request in running:
        request.cancel()
