"""Other kinds of servers than vLLM: their words for errors, and what they are sent."""

import json

import pytest

from tests.support.gateways import chat
from tests.support.tenants import tenant
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.gateway.upstream.kinds import kind_of
from warmgate.routing.protocol.table import RouteEntry

FULL, TOO_LONG = (True, False), (False, True)
OUT_OF_MEMORY = "CUDA out of memory. GPU 0 has a total capacity of 79.25 GiB; the queue is busy"
# Each as that server's source words it.
ERRORS = [
    ("vllm", 503, {"message": "The engine is currently busy.", "code": 503}, FULL),
    ("vllm", 400, {"message": "This model's maximum context length is 9", "code": 400}, TOO_LONG),
    ("sglang", 503, {"message": "The request queue is full.", "code": 503}, FULL),
    ("sglang", 400, {"message": "The input is longer than the model's context length"}, TOO_LONG),
    ("sglang", 400, {"message": "Input length (9) exceeds the maximum allowed length"}, TOO_LONG),
    ("llamacpp", 503, {"message": "no slot available", "type": "unavailable_error"}, FULL),
    ("llamacpp", 400, {"message": "?", "type": "exceed_context_size_error"}, TOO_LONG),
    ("openai", 429, {"message": "?", "code": "rate_limit_exceeded"}, FULL),
    ("openai", 400, {"message": "?", "code": "context_length_exceeded"}, TOO_LONG),
]


@pytest.mark.parametrize("in_a_stream", [False, True])
@pytest.mark.parametrize(("owner", "status", "error", "meaning"), ERRORS)
def test_each_servers_words_are_understood(owner, status, error, meaning, in_a_stream):
    for kind in kind_of(owner), kind_of("a proxy that hides it"):
        read = kind.read_error(
            200 if in_a_stream else status, json.dumps({"error": error}).encode()
        )
        assert (read.says_full, read.is_too_long) == meaning
        assert (read.status in (429, 503)) == read.says_full


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("status", [200, 500, 503])
def test_running_out_of_memory_is_not_being_full(owner, status):
    read = kind_of(owner).read_error(
        status, json.dumps({"error": {"message": OUT_OF_MEMORY}}).encode()
    )
    assert not read.says_full and read.status == max(status, 500)


@pytest.mark.parametrize(("owner", "status", "error", "meaning"), ERRORS)
async def test_a_fallback_follows(rig, owner, status, error, meaning):
    first = await rig.upstream(models=[{"id": "m", "owned_by": owner}])
    spare = await rig.upstream(models=["spare"])

    @first.answers
    async def refuse(seen):
        seen.send(whole(json.dumps({"error": error}).encode(), status))

    routes = [RouteEntry("route", "m", ("spare",))]
    gateway = await rig.gateway(first, spare, routes=routes, queue_seconds=0.05)
    reply = await gateway.post(chat(model="route"))
    assert reply.ok and reply.headers["x-warmgate-model"] == "spare"
    reason = "overloaded" if meaning == FULL else "too_long"
    assert await gateway.metric("fallbacks_total", reason=reason) == 1


async def test_a_plain_server_gets_no_priority_and_is_not_asked_for_vllms_metrics(rig):
    plain = await rig.upstream(models=[{"id": "m", "owned_by": "sglang"}], metrics="")
    gateway = await rig.gateway(plain, tenants=[tenant("a", priority="low")])
    key, checks, scrapes = {"Authorization": "Bearer sk-a"}, plain.checks, plain.scrapes
    for path in "/v1/chat/completions", "/v1/embeddings":
        assert (await gateway.post(chat(priority=99), path, headers=key)).ok
    assert all("priority" not in json.loads(seen.body) for seen in plain.seen)
    assert all("X-Vllm-Priority" not in seen.headers for seen in plain.seen)
    [endpoint] = gateway.inner.catalog.endpoints.values()
    await until(lambda: endpoint.check_now.set() or plain.checks > checks + 1)
    assert plain.scrapes == scrapes
