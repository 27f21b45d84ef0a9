"""Tenants' limits, at one gateway and over several."""

import asyncio
import socket
import time
from collections import Counter

import openai
import pytest

from tests.support.gateways import CHAT, TOKEN, chat
from tests.support.tenants import as_, set_tenants, tenant
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.gateway.store.spending import Spending
from warmgate.gateway.tenants.quotas import ROUND_SECONDS

A = as_("a")
USAGE = b'{"usage":{"prompt_tokens":40,"completion_tokens":20}}'


def limited(**limits):
    return [tenant("a", limits=limits), tenant("b")]


async def statuses(*gateways):
    return [(await gateway.post(headers=A)).status for gateway in gateways]


async def test_the_headers_and_the_error_are_openais(rig, engine):
    gateway = await rig.gateway(engine, tenants=limited(requests_per_minute=2))
    assert (await gateway.post(chat(model="unknown"), CHAT, A)).status == 404  # it is not counted
    first, second, third = [await gateway.post(headers=A) for _ in range(3)]
    assert {k: v for k, v in first.headers.items() if "ratelimit" in k} == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "1",
        "x-ratelimit-reset-requests": "30s",
    }
    assert second.ok and second.headers["x-ratelimit-remaining-requests"] == "0"
    assert (third.status, third.error["code"]) == (429, "rate_limit_exceeded")
    assert "requests_per_minute = 2" in third.error["message"]
    assert 0 < int(third.headers["retry-after-ms"]) <= 1000 * int(third.headers["Retry-After"])
    assert int(third.headers["Retry-After"]) <= 30 and len(engine.seen) == 2
    other = await gateway.post(headers=as_("b"))
    assert other.ok and "x-ratelimit-limit-requests" not in other.headers


async def test_the_sdk_waits_by_itself_and_then_gets_in(rig, engine):
    gateway = await rig.gateway(engine, tenants=limited(requests_per_minute=120))
    while (await gateway.post(headers=A)).ok:
        assert len(engine.seen) < 1000
    client, before = gateway.sdk("sk-a").with_options(max_retries=1), len(engine.seen)
    for _ in range(2):
        await client.chat.completions.create(**chat())
    assert len(engine.seen) == before + 2


async def test_a_changed_limit_keeps_what_was_used(rig, engine):
    gateway = await rig.gateway(engine, tenants=limited(requests_per_minute=1))
    assert await statuses(gateway, gateway) == [200, 429]
    set_tenants(gateway, *limited(requests_per_minute=2))
    assert await statuses(gateway, gateway) == [200, 429]
    set_tenants(gateway, tenant("a"))
    assert await statuses(gateway) == [200]


async def test_the_stored_day_counts_and_is_not_tried_again(rig, engine):
    gateway = await rig.gateway(engine, tenants=limited(tokens_per_day=100))
    spending, today = gateway.inner.ledger.spending, int(time.time() // 86400)
    spending.raise_to(Spending(today - 1, {"a": 100}))
    assert await statuses(gateway) == [200]
    spending.raise_to(Spending(today, {"a": 100}))
    with pytest.raises(openai.RateLimitError) as refusal:
        await gateway.sdk("sk-a").with_options(max_retries=2).chat.completions.create(**chat())
    assert refusal.value.code == refusal.value.type == "insufficient_quota"
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    assert refusal.value.response.headers["x-ratelimit-remaining-tokens"] == "0"


async def test_a_prompt_is_charged_while_it_runs(rig, engine):
    gateway = await rig.gateway(engine, tenants=limited(tokens_per_minute=1000))
    engine.holds()
    running = gateway.later(long := chat("x" * 3600), CHAT, A)
    await until(lambda: engine.seen)
    assert (await gateway.post(long, CHAT, A)).error["code"] == "rate_limit_exceeded"
    engine.seen[0].send(whole(USAGE))
    assert (await running).headers["x-ratelimit-remaining-tokens"] == "99"


@pytest.mark.parametrize("at", [(0, 1), (0,)], ids=["over both", "at one"])
async def test_a_burst_gets_the_limit_once(rig, engine, at):
    both = await rig.peers(2, engine, tenants=limited(requests_per_minute=30))
    replies = await asyncio.gather(*(both[at[n % len(at)]].post(headers=A) for n in range(100)))
    counts = Counter(reply.status for reply in replies)
    assert 30 <= counts[200] <= 36 and counts[200] + counts[429] == 100


@pytest.mark.parametrize("wave", [15, 25])
async def test_so_does_a_burst_in_waves_that_keeps_the_gateways_busy(rig, engine, wave):
    both, sent = await rig.peers(2, engine, tenants=limited(requests_per_minute=30)), []
    for _ in range(4):
        sent += [gateway.later(headers=A) for gateway in both * wave]
        await asyncio.sleep(0)
    burst = asyncio.gather(*sent)
    while not burst.done():
        time.sleep(2 * ROUND_SECONDS)  # as other work holds up each turn of the loop
        await asyncio.sleep(0)
    assert 30 <= sum(reply.ok for reply in await burst) <= 36


async def test_places_are_counted_over_all_gateways_and_freed_however_a_request_ends(rig, engine):
    one, two = await rig.peers(2, engine, tenants=limited(concurrent_requests=2))
    engine.holds()
    first, second = one.later(headers=A), one.later(headers=A)
    await until(lambda: len(engine.seen) == 2 == two.load)
    assert await statuses(one, two) == [429, 429]
    first.cancel()
    await until(lambda: two.load == 1)
    third = two.later(headers=A)
    await until(lambda: len(engine.seen) == 3)
    await one.stop()
    await asyncio.gather(second, return_exceptions=True)
    await until(lambda: not two.inner.peers.links)
    fourth = two.later(headers=A)
    await until(lambda: len(engine.seen) == 4)
    for seen in engine.seen[2:]:
        seen.send(whole())
    assert (await third).ok and (await fourth).ok


async def test_one_request_after_another_is_never_taken_for_two_at_once(rig, engine):
    both = await rig.peers(2, engine, tenants=limited(concurrent_requests=1))
    assert await statuses(*both * 10) == [200] * 20


async def test_a_gateway_that_starts_learns_what_was_used(rig, engine):
    options = {"env": TOKEN, "tenants": limited(requests_per_minute=2)}
    old = await rig.gateway(engine, **options)
    assert await statuses(old, old) == [200, 200]
    new = await rig.gateway(engine, peers=[old.url], **options)
    await until(lambda: new.inner.quotas._accounts["a"].requests)
    assert await statuses(new) == [429]


async def test_gateways_that_cannot_hear_each_other_each_allow_the_limit(rig, engine):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peers = [f"http://127.0.0.1:{silent.getsockname()[1]}"]
        tenants = limited(requests_per_minute=2)
        alone = await rig.gateway(engine, env=TOKEN, peers=peers, tenants=tenants)
        assert await statuses(alone, alone, alone) == [200, 200, 429]


async def test_a_burst_cannot_pass_the_days_limit(rig, engine):
    engine.holds()
    gateways = await rig.peers(2, engine, tenants=limited(tokens_per_day=1000))
    body = chat("four" * 100, max_tokens=100)
    burst = [gateways[n % 2].later(body, headers=A) for n in range(60)]
    await until(lambda: sum(one.done() for one in burst) + len(engine.seen) == 60)
    assert 4 <= len(engine.seen) <= 6
    for seen in engine.seen:
        seen.send(whole(USAGE))
    refusals = [reply for reply in await asyncio.gather(*burst) if not reply.ok]
    assert {reply.headers["Retry-After"] for reply in refusals} == {"1"}
    engine.answer = lambda seen: asyncio.sleep(0, seen.send(whole(USAGE)))
    assert await statuses(*gateways) == [200, 200]  # The answers took less than was reserved.


async def test_counting_tokens_has_a_limit_apart_and_a_limit_is_no_overload(rig, engine):
    tenants = [tenant("a", admin=True, limits={"requests_per_minute": 1})]
    gateway = await rig.gateway(engine, tenants=tenants)
    counts = [(await gateway.post(path="/tokenize", headers=A)).status for _ in range(11)]
    assert counts == [200] * 10 + [429] and await statuses(gateway, gateway) == [200, 429]
    outcomes = [
        await gateway.metric("requests_total", outcome=o) for o in ("limited", "overloaded")
    ]
    assert outcomes == [2, 0]
