"""Adapters that engines load while they run, through gateways, on simulated engines."""

import asyncio
import json
import secrets
from collections import Counter

import pytest
from msgspec.structs import replace

from bench.adapters import engine as simulated
from tests.support.gateways import chat
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.engine.node.guard.warmgate_adapters import loader
from warmgate.gateway.cluster import adapters
from warmgate.routing.protocol.table import LiveAdapters, ModelEntry, RouteEntry

REPLICA = "x-warmgate-replica"
SOURCES = {name: f"org/{name}" for name in "abcd"}


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name in ("SETTLE", "UNFINISHED"):
        monkeypatch.setattr(loader, f"{name}_SECONDS", 0)
    monkeypatch.setattr(adapters, "_PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(adapters, "_PAUSE_SECONDS", 0.01)


async def serve(gateway, replicas, sources=SOURCES, folder="", hold=False, **fields):
    models = (ModelEntry("m", live=LiveAdapters(sources, str(folder), hold)),)
    catalog = gateway.inner.catalog
    gateway.inner.apply(replace(catalog.table, models=models, replicas=tuple(replicas), **fields))
    await until(lambda: len(catalog.models["m"].serving) == len(replicas))


@pytest.fixture
async def replicas(rig):
    return [await rig.stack.enter_async_context(simulated(f"m-{n}", 2)) for n in range(2)]


async def text(gateway, model):
    reply = await gateway.post(chat("Why? " * 100, model=model))
    assert reply.status == 200, reply.body
    answer = json.loads(reply.body)
    assert answer["model"] == reply.headers["x-warmgate-model"] == model
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["message"]["content"], cached > 0


async def test_adapters_are_added_changed_and_removed(gateway, replicas):
    await serve(gateway, replicas, {"a": "org/one"})
    base, first, again = [await text(gateway, name) for name in "maa"]
    assert base[0] != first[0] == again[0] and (first[1], again[1]) == (False, True)
    await serve(gateway, replicas, {"a": "org/two"})
    changed, is_cached = await text(gateway, "a")
    assert changed != first[0] and not is_cached
    await serve(gateway, replicas, {"b": "org/one"})
    assert (await gateway.post(chat(model="a"))).status == 404
    assert [model.id async for model in gateway.sdk().models.list()] == ["m", "b"]


async def test_every_gateway_goes_where_the_adapter_is(rig, engine, replicas):
    gateways = await rig.peers(2, engine)
    for gateway in gateways:
        await serve(gateway, replicas)
    for number, name in enumerate("abcd" * 3 + "dcba" * 2 + "a"):
        assert (await gateways[number % 3 % 2].post(chat(str(number), model=name))).status == 200
        await until(lambda: len({one.inner.router.adapters.uses.total() for one in gateways}) == 1)
    await until(lambda: sum(r.loads for r in gateways[0].inner.adapters.reports.values()) >= 4)
    newcomer = await rig.gateway(engine)
    await serve(newcomer, replicas)
    await until(lambda: len(newcomer.inner.adapters.reports) == 2)
    assert await newcomer.metric("adapter_loads_total") == 4
    status = json.loads((await newcomer.get("/status.json")).body)
    for adapter in status["adapters"]:
        assert [(await newcomer.post(chat(model=adapter["name"]))).headers[REPLICA]] == adapter[
            "replicas"
        ]


async def test_a_busy_adapter_spreads(gateway, replicas):
    await serve(gateway, replicas)
    bodies = [chat(str(number), model="a", max_tokens=150) for number in range(24)]
    replies = await asyncio.gather(*map(gateway.post, bodies))
    counts = Counter(reply.headers[REPLICA] for reply in replies)
    assert len(counts) == 2 and min(counts.values()) >= 4


async def test_a_subfolder_is_served_at_its_first_request(gateway, replicas, tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "_PERIOD_SECONDS", 600)
    (folder := tmp_path / "folder").mkdir(), (tmp_path / "secret").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret"), (folder / "m").mkdir()
    await serve(gateway, replicas, {}, folder)
    for name in ("new", "../secret", str(tmp_path / "secret"), "link", ".", "..", "m/..", "\0"):
        assert (await gateway.post(chat(model=name))).error["code"] == "model_not_found"
    (folder / "new").mkdir()
    await text(gateway, "new")
    assert [model.id async for model in gateway.sdk().models.list()] == ["m", "new"]
    assert not gateway.inner.catalog.models["m"].is_adapter
    (folder / "new").rmdir()
    assert (await gateway.post(chat(model="new"))).error["code"] == "model_not_found"


async def test_a_gateway_without_the_folder_asks_the_engines(
    gateway, replicas, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapters, "_subfolders", lambda folder: set())
    await serve(gateway, replicas, {}, tmp_path)
    (tmp_path / "new").mkdir()
    await text(gateway, "new")
    await serve(gateway, [], {}, tmp_path)
    assert (await gateway.get("/v1/models/new")).status == 200


async def test_a_broken_adapter_counts_against_no_replica_and_can_fall_back(gateway, replicas):
    await serve(gateway, replicas, {"bad": "/no/such"}, routes=(RouteEntry("r", "bad", ("m",)),))
    for _ in range(20):
        reply = await gateway.post(chat(model="bad"))
        assert reply.status == 422 and "has no folder /no/such" in reply.error["message"]
    for endpoint in gateway.inner.catalog.endpoints.values():
        assert not (endpoint.problem or endpoint.replica.refusals or endpoint.replica.slots.recent)
    assert (await gateway.post(chat(model="r"))).headers["x-warmgate-model"] == "m"
    await until(lambda: "/no/such" in gateway.inner.adapters.problems().get("bad", ""))


async def test_a_problem_is_forgotten_once_the_adapter_works(
    gateway, replicas, tmp_path, monkeypatch
):
    monkeypatch.setattr(loader, "RETRY_SECONDS", 0)
    await serve(gateway, replicas, {"late": str(tmp_path / "late")})

    async def has_failed_everywhere():
        await gateway.post(chat(secrets.token_hex(), model="late"))
        return sum(bool(one.problems) for one in gateway.inner.adapters.reports.values()) == 2

    await until(has_failed_everywhere)
    (tmp_path / "late").mkdir()
    await text(gateway, "late")
    await until(lambda: not gateway.inner.adapters.problems())


async def test_a_request_waits_for_files_and_a_client_cannot_give_orders(gateway, engine):
    [entry] = gateway.inner.catalog.table.replicas
    await serve(gateway, [replace(entry, model="m", adapter_slots=1)])
    not_yet = loader.AdapterError(503, "adapter_loading", "Try again.").body

    @engine.answers
    async def answer(seen):
        seen.send(whole(not_yet, 503) if len(engine.seen) < 3 else whole())

    for name in "am":
        forged = {loader.HEADER: '["x", "/etc", ""]'}
        assert (await gateway.post(chat(model=name), headers=forged)).status == 200
    orders = [seen.headers.getall(loader.HEADER, []) for seen in engine.seen]
    assert orders == [*[['["a", "org/a", ""]']] * 3, []]
    assert gateway.inner.router.replicas[entry.url].max_requests == entry.max_requests


async def test_only_engines_that_were_started_for_adapters_get_them(gateway, replicas):
    old = replace(replicas[0], adapter_slots=0)
    await serve(gateway, [old])
    assert "was started for adapters" in (await gateway.post(chat(model="a"))).error["message"]
    await serve(gateway, [old], hold=True)
    request = gateway.later(chat(model="a"))
    await until(lambda: gateway.queued)
    await serve(gateway, [old, replicas[1]], hold=True)
    assert (await request).headers[REPLICA] == "m-1"
