"""What each kind of key can see and do, on every route."""

import base64
import itertools
import json

import pytest

from tests.support.gateways import CHAT, TOKEN, chat
from tests.support.tenants import as_, entry, set_tenants, tenant, with_guarded_engines
from tests.support.waiting import until
from warmgate.engine.config.file_watch import Poller
from warmgate.gateway.errors import Refusal
from warmgate.gateway.routes import FORWARDED
from warmgate.gateway.tenants.authenticate import authenticate
from warmgate.gateway.tenants.keys import Keys
from warmgate.routing.protocol.secrets import key_hash

OLD_KEY = {"WARMGATE_API_KEYS": "sk-old"}
TENANTS = [
    tenant("root", admin=True),
    tenant("team", models=["m"]),
    tenant("confidential-team", private_cache=True),
]
KEYS = {
    "none": {},
    "wrong": as_("nobody"),
    "the hash": {"Authorization": f"Bearer {TENANTS[0].keys[0]}"},
    "the cluster's": {"Authorization": f"Bearer {TOKEN['WARMGATE_CLUSTER_TOKEN']}"},
    "old": as_("old"),
    "admin": as_("root"),
    "team": as_("team"),
    "team, for Anthropic": {"x-api-key": "sk-team"},
}
JSON_ROUTES = [path for path, route in FORWARDED.items() if not route.upload]
CACHES = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="99",enable_prefix_caching="%s"} 1'


async def read_by(gateway):
    """Once it has read its engines' metrics."""
    await until(lambda: all(r.reading.cache_tokens for r in gateway.inner.router.replicas.values()))
    return gateway


async def ask(gateway, path, model, headers):
    if not FORWARDED[path].upload:
        return await gateway.post(chat(model=model), path, headers)
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    return await gateway.post(f"model={model}".encode(), path, headers | form)


@pytest.mark.parametrize("kind", KEYS)
async def test_every_route_with_every_kind_of_key(rig, kind):
    shared = await rig.upstream(metrics=CACHES % False)
    other = await rig.upstream(models=["confidential"], metrics=CACHES % False)
    gateway = await read_by(await rig.gateway(shared, other, env=OLD_KEY | TOKEN, tenants=TENANTS))
    assert (await gateway.post(chat(model="confidential"), CHAT, as_("confidential-team"))).ok
    headers = KEYS[kind] | {"x-warmgate-explain": "1", "X-Forwarded-For": "192.0.2.1"}
    is_admin = kind in ("old", "admin")
    is_known = is_admin or kind.startswith("team")

    def check(reply, for_admin, for_team):
        assert reply.status == (for_admin if is_admin else for_team if is_known else 401), reply.url
        if not is_admin:
            assert "x-warmgate-decision" not in reply.headers
            shown = f"{reply.headers} {reply.body}".replace("`confidential`", "")  # its own words
            assert "confidential" not in shown and other.id not in shown

    for path in FORWARDED:
        check(reply := await ask(gateway, path, "m", headers), 200, 200)
        assert ("x-warmgate-decision" in reply.headers) == is_admin
        check(await ask(gateway, path, "confidential", headers), 200, 404)
        check(await ask(gateway, path, "unknown", headers), 404, 404)
        check(await ask(gateway, path, "", headers), 400, 200)
    assert len(other.seen) == 1 + is_admin * len(FORWARDED)
    assert len(shared.seen) == (1 if is_admin else 2 * is_known) * len(FORWARDED)
    for path, for_admin, for_team in [
        ("/v1/models", 200, 200),
        ("/v1/models/m", 200, 200),
        ("/v1/models/confidential", 200, 404),
        ("/status", 200, 403),
        ("/status.json", 200, 403),
        ("/metrics", 200, 403),
        ("/metrics/targets", 200, 403),
        (f"/metrics/engines/{shared.id}", 200, 403),
        ("/metrics/controller", 404, 403),
        ("/no/such/route", 404, 404),
    ]:
        check(await gateway.get(path, headers=headers), for_admin, for_team)
    await until(lambda: gateway.inner.own_routes.ready)  # once it has read the day's usage
    for path in ("/livez", "/readyz", "/health"):
        reply = await gateway.get(path, headers=headers)
        assert (reply.status, reply.body) == (200, b"")
    is_peer = (await gateway.get("/warmgate/peer", headers=headers)).status != 401
    assert is_peer == (kind == "the cluster's")


async def test_a_model_that_is_anothers_looks_like_one_that_does_not_exist(rig):
    engine = await rig.upstream(models=["m", {"id": "sql", "parent": "m"}])
    gateway = await rig.gateway(engine, tenants=[tenant("a", models=["sql"])])
    hidden, unknown = [await gateway.post(chat(model=n), CHAT, as_("a")) for n in ("m", "x")]
    assert hidden.body.replace(b"`m`", b"`x`") == unknown.body
    assert hidden.error["code"] == "model_not_found"
    # The engine would answer a request that names no model with the adapter's base.
    assert (await gateway.post({"messages": []}, CHAT, as_("a"))).error["code"] == "model_required"
    twice = b'{"model": "sql", "messages": [], "mod\\u0065l": "m"}'
    assert (await gateway.post(twice, CHAT, as_("a"))).status == 404
    assert [model.id async for model in gateway.sdk("sk-a").models.list()] == ["sql"]
    assert not engine.seen


async def test_a_browser_needs_an_admins_key_and_this_machine_needs_none_for_metrics(rig, engine):
    gateway = await rig.gateway(engine, tenants=TENANTS)

    async def status(name):
        basic = base64.b64encode(f"anyone:sk-{name}".encode()).decode()
        return (await gateway.get("/status", headers={"Authorization": f"Basic {basic}"})).status

    assert [await status(name) for name in ("root", "team", "nobody")] == [200, 403, 401]
    assert (await gateway.get("/metrics")).ok
    assert (await gateway.get("/metrics", headers=as_("team"))).status == 403


async def test_tenants_change_while_it_serves(rig, gateway):
    async def statuses():
        return [(await gateway.post(headers=h)).status for h in ({}, as_("a"), as_("b"))]

    assert await statuses() == [200, 200, 200]
    set_tenants(gateway, tenant("a"))
    assert await statuses() == [401, 200, 401]
    set_tenants(gateway, tenant("a", models=[]), tenant("b"))
    assert await statuses() == [401, 404, 200]


async def test_the_old_keys_can_be_given_terms_which_outlast_their_deletion(rig, engine):
    gateway = await rig.gateway(engine, env=OLD_KEY, tenants=[tenant("a")])
    statuses = []
    for default in ([], [{}], [], [{"admin": True}]):
        set_tenants(gateway, tenant("a"), *(tenant("default", keys=[], **one) for one in default))
        statuses.append((await gateway.get("/status", headers=as_("old"))).status)
    assert statuses == [200, 403, 403, 200]


def test_a_gateway_beyond_loopback_stays_shut_when_the_file_loses_its_tenants():
    keys = Keys({}, Poller, (tenant("a"),))
    keys.check_exposure("0.0.0.0", no_auth=False)
    keys.set_tenants(())
    assert keys.required and not keys.caller_of("sk-a")


async def test_a_key_is_not_called_wrong_before_the_controller_has_sent_the_tenants():
    class Http:
        headers = as_("a")

    keys = Keys(OLD_KEY, Poller, None)
    with pytest.raises(Refusal) as refusal:
        await authenticate(keys, Http)
    assert refusal.value.status == 503
    keys.set_tenants((tenant("a"),))
    assert (await authenticate(keys, Http)).tenant.name == "a"


def test_the_clusters_token_is_no_tenants_key():
    token = TOKEN["WARMGATE_CLUSTER_TOKEN"]
    keys = Keys(TOKEN, Poller, (tenant("a", keys=[key_hash(token), *entry("a")["keys"]]),))
    assert keys.caller_of("sk-a") and not keys.caller_of(token)


async def test_without_tenants_a_client_says_what_it_likes_to_the_engine(gateway, engine):
    body = b'{ "model":"m", "priority": -5, "cache_salt": "warmgate-x", "stream": true }'
    await gateway.post(body, CHAT, {"X-Vllm-Priority": "-7"})
    assert (engine.seen[0].body, engine.seen[0].headers["X-Vllm-Priority"]) == (body, "-7")


def priority_at(seen):
    """As vLLM finds it: a header on four routes, and else the body's field."""
    field = json.loads(seen.body).get("priority", 0)
    reads_header = seen.target in (CHAT, "/v1/completions", "/v1/responses", "/v1/messages")
    [header] = seen.headers.getall("X-Vllm-Priority")
    return int(header) if reads_header else field


@pytest.mark.parametrize(
    ("own", "headers", "fields", "expected"),
    [
        ("high", {}, {}, -1),
        ("normal", {}, {}, 0),
        ("low", {}, {}, 1),
        ("high", {"x-warmgate-priority": "normal"}, {}, 0),
        ("high", {"x-warmgate-priority": "LOW"}, {"priority": -1}, 1),
        ("low", {"x-warmgate-priority": "high"}, {}, 1),
        ("low", {"x-vllm-priority": "-99"}, {"priority": -99}, 1),
        ("low", {"Connection": "X-Vllm-Priority"}, {"priority": 0}, 1),
        ("normal", {}, {"priority": "-5"}, 0),
        ("normal", {}, {"priority": -5.0}, 0),
        ("normal", {}, {"priority": 2**70}, 0),
        ("high", {}, {"priority": 7}, 7),
    ],
)
async def test_a_client_can_lower_its_priority_and_never_raise_it(
    rig, engine, own, headers, fields, expected
):
    gateway = await rig.gateway(engine, tenants=[tenant("a", priority=own, private_cache=False)])
    for path in (path for path in JSON_ROUTES if FORWARDED[path].computes):
        assert (await gateway.post(chat(**fields), path, as_("a") | headers)).ok
        assert priority_at(engine.seen[-1]) == expected, path


@pytest.mark.parametrize(
    "body",
    [
        b'{"priority": 5, "cache_salt": "a", "priorit\\u0079": -9, "cache_sal\\u0074": "b"}',
        b'{"priority": -9, "cache_salt": "b", "input": "\\ud83d", "x": NaN}',
        '{"priority": -9, "cache_salt": "b"}'.encode("utf-16"),
        b'{"priorit\\u0079": -9, "cache_salt": "b", "input": [%b0]}' % (b"0," * 600_000),
    ],
    ids=["twice and escaped", "not strict", "utf-16", "dense"],
)
async def test_no_way_of_writing_a_body_keeps_its_own_priority_or_salt(rig, engine, body):
    gateway = await rig.gateway(engine, tenants=[tenant("a", private_cache=True)])
    assert (await gateway.post(body, "/v1/embeddings", as_("a"))).ok
    sent = json.loads(engine.seen[0].body)
    assert sent["priority"] == 0 and sent["cache_salt"].startswith("warmgate-")


async def test_a_priority_that_does_not_exist_is_refused(gateway):
    reply = await gateway.post(headers={"x-warmgate-priority": "lowest"})
    assert (reply.status, reply.error["code"]) == (400, "invalid_priority")


async def test_a_body_is_left_alone_where_nothing_needs_changing(rig, engine):
    gateway = await rig.gateway(engine, tenants=[tenant("a", priority="high", private_cache=False)])
    body = b'{ "model" : "m",\n"cache_salt": "mine", "seed": 18446744073709551617 }'
    await gateway.post(body, CHAT, as_("a"))
    assert engine.seen[0].body == body


async def test_no_client_can_send_the_salt_of_a_private_cache(rig):
    engine = await rig.upstream(metrics=CACHES % False)
    tenants = [tenant("a"), tenant("b"), tenant("open", private_cache=False)]
    one, two = [await read_by(each) for each in await rig.peers(2, engine, tenants=tenants)]

    async def salt(name, path=CHAT, gateway=one, **fields):
        assert (await gateway.post(chat(**fields), path, as_(name))).ok
        return json.loads(engine.seen[-1].body).get("cache_salt")

    own = await salt("a")
    for path in (path for path in JSON_ROUTES if FORWARDED[path].computes):
        assert await salt("a", path, two) == await salt("a", path, cache_salt=None) == own
        assert own not in [await salt(name, path, cache_salt=own) for name in ("b", "open")]
    users = [await salt(name, cache_salt=user) for name in ("a", "b") for user in ("x", "y", 1)]
    assert len({own, await salt("b"), *users}) == 8
    assert [await salt("open"), await salt("open", cache_salt="x")] == [None, "x"]


async def test_a_private_prefix_is_no_part_of_anothers_routing(rig, engine):
    tenants = [tenant(name, private_cache=name == "a", admin=True) for name in ("a", "b", "c")]
    gateway = await rig.gateway(engine, tenants=tenants)

    async def is_warm(name):
        headers = as_(name) | {"x-warmgate-explain": "1"}
        reply = await gateway.post(chat("a long prefix " * 300), CHAT, headers)
        [candidate] = json.loads(reply.headers["x-warmgate-decision"])["candidates"]
        return candidate["cached_tokens"] > 0

    assert [await is_warm(name) for name in "aabc"] == [False, True, False, True]


@pytest.mark.parametrize(
    ("metrics", "status"),
    [
        (CACHES % False, 200),
        ((CACHES % True).replace("99", "1"), 200),  # an encoder
        (CACHES % True, 400),
        (CACHES.replace(',enable_prefix_caching="%s"', ""), 400),
        ((CACHES % True).replace("99", "None"), 400),
        ("", 400),
        (None, 400),
    ],
)
async def test_a_route_without_a_salt_needs_proof_that_nothing_is_cached(rig, metrics, status):
    engine = await rig.upstream(metrics=metrics)
    gateway = await rig.gateway(engine, tenants=[tenant("a"), tenant("b", private_cache=False)])
    await until(lambda: engine.scrapes > (metrics is not None))
    for path in ("/v2/embed", "/v1/audio/transcriptions", "/v1/audio/translations"):
        assert (await ask(gateway, path, "m", as_("a"))).status == status
        assert (await ask(gateway, path, "m", as_("b"))).ok


async def test_our_own_engines_are_told_the_salt_on_every_route(rig, engine):
    gateway = await rig.gateway(engine, tenants=[tenant("a"), tenant("b", private_cache=False)])
    with_guarded_engines(gateway)
    await gateway.post(chat(), CHAT, as_("a"))
    salt = json.loads(engine.seen[0].body)["cache_salt"]
    for path, name in itertools.product(FORWARDED, "ab"):
        assert (await ask(gateway, path, "m", as_(name) | {"x-warmgate-salt": "theirs"})).ok
        assert engine.seen[-1].headers.getall("x-warmgate-salt", []) == [salt] * (name == "a")
