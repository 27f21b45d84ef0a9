"""What a client's body and headers may make an engine do."""

import json
import socket

import aiohttp
import pytest

from tests.support.gateways import CHAT, chat
from tests.support.tenants import as_, tenant, with_guarded_engines
from warmgate.gateway.request import media_hosts

TENANTS = [tenant("a"), tenant("b"), tenant("open", private_cache=False)]
NAMES = {"public.example": ["8.8.8.8"], "both.example": ["8.8.8.8", "10.0.0.1"], "minio": ["::1"]}
PADDINGS = {"small": "", "large": "x" * 2**21, "dense": [0] * 600_000}


@pytest.fixture(autouse=True)
def own_names(monkeypatch):
    """Nothing is fetched in these tests, and no name server is asked."""

    async def resolve(name):
        flags = socket.AI_NUMERICHOST
        return [
            found
            for at in NAMES.get(name, [name])
            for found in socket.getaddrinfo(at, 0, flags=flags)
        ]

    monkeypatch.setattr(media_hosts, "resolve_name", resolve)


def image(url, **more):
    return chat([{"type": "image_url", "image_url": {"url": url}, **more}])


@pytest.mark.parametrize("size", PADDINGS)
async def test_a_tenant_cannot_send_fields_for_the_engines_insides(rig, engine, size):
    gateway, plain = await rig.gateway(engine, tenants=TENANTS), await rig.gateway(engine)
    for fields in [
        {"kv_transfer_params": {"remote_host": "10.0.0.1", "prompt_token_ids": [1]}},
        {"ec_transfer_params": {"a": 1}},
        {"vllm_xargs": {"kv_transfer_params": "a"}},
        {"vllm_xargs": {"own": "x" * 2**17, "warmgate_replayed": 1}},
    ]:
        body = json.dumps(chat(padding=PADDINGS[size], **fields)).replace("_x", "_\\u0078").encode()
        reply = await gateway.post(body, CHAT, as_("open"))
        assert (reply.status, [reply.error["param"]]) == (400, list(fields)) and not engine.seen
    assert (await plain.post(body)).ok and engine.seen[0].body == body
    own = chat(vllm_xargs={"ngram_size": 3}, kv_transfer_params=None)
    assert (await gateway.post(own, CHAT, as_("a"))).ok


async def test_nor_in_a_form(rig, engine):
    gateway = await rig.gateway(engine, tenants=TENANTS)
    for xargs, status in (({"kv_transfer_params": "a"}, 400), ({"own": 1}, 200)):
        for is_multipart in (True, False):
            fields = {"model": "m", "vllm_xargs": json.dumps(xargs)}
            form = aiohttp.FormData(fields, default_to_multipart=is_multipart)
            reply = await gateway.get(
                "/v1/audio/translations", "POST", data=form, headers=as_("open")
            )
            assert reply.status == status


async def test_usage_cannot_be_hidden_behind_options_too_large_to_read(rig, engine):
    gateway = await rig.gateway(engine, tenants=TENANTS)
    body = chat(stream=True, stream_options={"padding": PADDINGS["large"]})
    assert (await gateway.post(body, CHAT, as_("a"))).error["param"] == "stream_options"


async def test_a_tenants_headers_for_the_engines_insides_are_dropped(rig, engine):
    gateway = await rig.gateway(engine, tenants=TENANTS)
    sent = dict.fromkeys(["X-data-parallel-rank", "X-Warmgate-New", "x-warmgate-media-hosts"], "1")
    await gateway.post(chat(), CHAT, as_("a") | sent | {"traceparent": "1"})
    assert [name for name, value in engine.seen[0].headers.items() if value == "1"] == [
        "traceparent"
    ]


@pytest.mark.parametrize("size", ["small", "large"])
async def test_a_uuid_is_its_tenants_own(rig, engine, size):
    gateway = await rig.gateway(engine, tenants=TENANTS)
    kept = {"role": "assistant", "content": [{"input": {"uuid": "1", "n": 2**70, "s": "\ud83d"}}]}

    async def at_engine(name, uuid):
        body = image("data:,", uuid=uuid) | {"padding": PADDINGS[size]}
        body["messages"].append(kept)
        assert (await gateway.post(body, CHAT, as_(name))).ok
        first, second = json.loads(engine.seen[-1].body)["messages"]
        assert second == kept
        return first["content"][0]["uuid"]

    own = await at_engine("a", "1")
    assert await at_engine("a", "1") == own != await at_engine("a", "2")
    assert own not in [await at_engine(name, one) for name in ("b", "open") for one in ("1", own)]


@pytest.mark.parametrize(
    "host",
    "127.0.0.1 127.1 2130706433 0x7f.1 0.0.0.0 10.0.0.1 169.254.0.9 100.64.0.1 [::1] [fe80::1] "
    "[::ffff:10.0.0.1] [64:ff9b::a00:1] both.example minio unknown.example 8.8.8.8@10.0.0.1 "
    "10.0.0.1\\@8.8.8.8 %31%30.0.0.1 ①⓪.0.0.1".split(),
)
async def test_no_spelling_of_an_inner_host_reaches_the_engine(gateway, engine, host):
    reply = await gateway.post(image(f"HTTP://{host}:81/a.png"))
    assert reply.status == 400 and "data:" in reply.error["message"] and not engine.seen


async def test_nor_from_any_place_in_a_body(gateway, engine):
    url = "http://10.0.0.1/a"
    source = {"type": "image", "source": {"type": "url", "url": url}}
    for path, body in [
        (CHAT, chat([{"video_url": url}])),
        (CHAT, image(url) | {"padding": PADDINGS["large"]}),
        (CHAT, image(url) | {"padding": PADDINGS["dense"]}),
        ("/tokenize", chat([{"audio_url": {"url": url}}])),
        ("/v1/chat/completions/batch", {"messages": [image(url)["messages"]]}),
        ("/v1/messages", chat([{"type": "tool_result", "content": [source]}])),
        ("/v1/responses", {"input": [{"output": [{"type": "input_image", "image_url": url}]}]}),
        ("/v1/rerank", {"query": "a", "documents": {"content": [{"image_url": {"url": url}}]}}),
        ("/v2/embed", {"images": [url]}),
    ]:
        escaped = json.dumps(body).replace('url"', '\\u0075rl"').encode()
        assert (await gateway.post(escaped, path)).status == 400, body
    assert not engine.seen


async def test_public_and_listed_hosts_pass_and_the_body_is_left_alone(rig, engine):
    gateway = await rig.gateway(engine, settings={"media_hosts": ("MinIO", "*.corp")})
    hosts = ["8.8.8.8", "[2001:4860::1]", "u:p@public.example", "minio:9000", "files.corp"]
    bodies = [image(f"https://{host}/a b?c=é", uuid="1") for host in hosts]
    for body in [*bodies, image("data:image/png;base64,AA"), chat("See http://10.0.0.1/")]:
        assert (await gateway.post(body)).ok and engine.seen[-1].body == json.dumps(body).encode()
        assert "x-warmgate-media-hosts" not in engine.seen[-1].headers


async def test_our_own_engines_get_the_list_and_judge_what_does_not_resolve_here(rig, engine):
    gateway = await rig.gateway(engine, settings={"media_hosts": ("a", "b")})
    with_guarded_engines(gateway)
    assert (await gateway.post(image("http://unknown.example/a"))).ok
    assert engine.seen[0].headers["x-warmgate-media-hosts"] == "a,b"
    assert (await gateway.post(image("http://both.example/a"))).status == 400
