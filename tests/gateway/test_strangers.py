"""Web pages, scrapers without a key, cookies, and the keys of upstreams."""

import pytest

from tests.support.gateways import CHAT, chat
from tests.support.tenants import as_
from tests.support.upstreams import whole
from warmgate.routing.protocol.secrets import secret_for_each

OPENED = {"cors_origins": ("https://app.example",), "allowed_hosts": ("*.LLM.example",)}
BROWSER = {"User-Agent": "Mozilla/5.0"}


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"} | BROWSER, None),
        ({"Host": "[::1]:8000"} | BROWSER, None),
        ({"Host": "10.1.2.3"} | BROWSER, None),
        ({"Host": "a-container:8000"}, None),
        ({"Host": "eu.llm.example.:443"} | BROWSER, None),
        ({"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}, None),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, None),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, "origin_not_allowed"),
        ({"Origin": "https://evil.example"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, "origin_not_allowed"),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.evil.example"}, "host_not_allowed"),
        ({"Host": "localhost.evil.example"}, "host_not_allowed"),
        ({"Host": "a-neighbour"} | BROWSER, "host_not_allowed"),
    ],
)
async def test_without_keys_no_foreign_page_is_answered(rig, engine, headers, code):
    gateway = await rig.gateway(engine, settings=OPENED)
    replies = [await gateway.post(headers=headers)]
    for path in ("/status.json", "/v1/models", "/metrics", "/metrics/targets"):
        replies.append(await gateway.get(path, headers=headers))
    assert {reply.error and reply.error["code"] for reply in replies} == {code}
    assert len(engine.seen) == (not code) and (await gateway.get("/readyz", headers=headers)).ok


async def test_with_keys_any_name_will_do(rig, engine):
    gateway = await rig.gateway(engine, env={"WARMGATE_API_KEYS": "sk-a"})
    assert (await gateway.post(headers=as_("a") | {"Host": "llm.example"})).ok


@pytest.mark.parametrize(
    "rest",
    [
        b"1.1\r\nHost: 127.0.0.1\r\nX-Forwarded-For: 192.0.2.1",
        b"1.1\r\nHost: 127.0.0.1\r\nVia: 1.1 proxy",
        b"1.1\r\nHost: llm.example",
        b"1.1\r\nHost: 10.0.0.1:8000",
        b"1.0\r\nHost: 127.0.0.1",
    ],
)
async def test_with_keys_a_stranger_gets_no_metrics_through_a_proxy_here(rig, engine, rest):
    gateway = await rig.gateway(engine, env={"WARMGATE_API_KEYS": "sk-a"})
    head = b"GET /metrics HTTP/%b\r\nConnection: close\r\n" % rest
    refused, shown = [
        await gateway.raw(head + end) for end in (b"\r\n", b"x-api-key: sk-a\r\n\r\n")
    ]
    assert b" 401 " in refused and engine.id.encode() not in refused and engine.id.encode() in shown


@pytest.mark.parametrize("status", [200, 400, 500])
async def test_cookies_pass_in_neither_direction(gateway, engine, status):
    @engine.answers
    async def _(seen):
        seen.send(whole(status=status, headers=b"Set-Cookie: a=1\r\n"))

    reply = await gateway.post(chat(), CHAT, {"Cookie": "session=secret"})
    assert "Set-Cookie" not in reply.headers and "Cookie" not in engine.seen[0].headers


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("", ["", ""]),
        ("a\n", ["a", "a"]),
        ("# for all\na # too, b", ["a", "a"]),
        ("a,\n\nb,", ["a", "b"]),
        (",b", ["", "b"]),
        ("\r\nb", ["", "b"]),
        ("a, ", ["a", ""]),
        ("a,b,c", None),
        (",,c", None),
    ],
)
def test_an_upstreams_key_is_the_one_in_its_place(text, keys):
    assert secret_for_each(text, 2) == keys


async def test_an_upstream_with_an_empty_place_gets_no_key(rig):
    local, hosted = await rig.upstream(), await rig.upstream(models=["big"], key="b")
    gateway = await rig.gateway(local, hosted, upstream_keys=["", "b"])
    assert (await gateway.post()).ok and (await gateway.post(chat(model="big"))).ok
    assert "Authorization" not in local.seen[0].headers
