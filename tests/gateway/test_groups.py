"""Data-parallel ranks are replicas to a gateway, but for this: those of one group die together."""

from msgspec.structs import replace

from tests.support.gateways import chat
from warmgate.routing.protocol.table import RoutingSettings, Table


async def grouped(rig, *groups):
    engines = [await rig.upstream() for _ in groups]
    gateway = await rig.gateway(*engines)
    entries = {one.entry.url: one.entry for one in gateway.inner.catalog.endpoints.values()}
    pairs = zip(engines, groups, strict=True)
    replicas = tuple(replace(entries[engine.url], group=group) for engine, group in pairs)
    gateway.inner.apply(Table(routing=RoutingSettings("round-robin"), replicas=replicas))
    return gateway, engines


def die_at_a_request(engines):
    for engine in engines:

        @engine.answers
        async def die(seen, engine=engine):
            await engine.stop()


async def test_a_request_goes_on_in_another_group(rig):
    gateway, engines = await grouped(rig, *"aaaaaab")
    die_at_a_request(doomed := engines[:-1])
    while not any(engine.seen for engine in doomed):
        assert (await gateway.post(chat())).ok
    assert sum(len(engine.seen) for engine in doomed) == 1


async def test_a_groups_death_is_one_crash_against_a_body(rig):
    gateway, engines = await grouped(rig, *"aaa")
    die_at_a_request(engines)
    assert (await gateway.post(chat())).status != 422
    assert [len(suspects) for suspects in gateway.inner.router.suspects.by_body.values()] == [1]
