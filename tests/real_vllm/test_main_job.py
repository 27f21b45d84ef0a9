"""Each API and kind of answer, for tenants, on one real engine. `thinking/` adds reasoning."""

import asyncio
import json
import re
from pathlib import Path

import anthropic
import jsonschema
import pytest

from tests.support.gateways import chat
from tests.support.models import CHAT_MODEL, downloaded
from tests.support.processes import http, warmgate
from tests.support.ray_cluster import given_to
from tests.support.tenants import entry
from tests.support.thinking import (
    CALL,
    ENGINE_ARGS,
    PATHS,
    request,
    schema_of,
    streamed_and_whole,
)
from tests.support.waiting import until
from warmgate.gateway.routes import FORWARDED
from warmgate.routing.protocol.secrets import key_hash

pytestmark = pytest.mark.vllm
CITY = schema_of("city")
SLOTS = 6
KINDS = {
    "text": {"prompt": "Say hello.", "max_tokens": 4},
    "schema": {"prompt": "Give facts about Paris as JSON.", "max_tokens": 40, "schema": CITY},
    "forced call": {"prompt": "Give facts about Paris.", "max_tokens": 60, "tool": CITY},
    "free call": {"prompt": CALL, "max_tokens": 60, "tool": CITY},
}


@pytest.fixture(scope="module")
def served(launch_once):
    model = {"name": "m", "source": downloaded(CHAT_MODEL), "env": {"VLLM_SERVER_DEV_MODE": "1"}}
    model["engine_args"] = ENGINE_ARGS | {"max_num_seqs": SLOTS, "reasoning_parser": None}
    tenants = [entry(name) for name in ("none", "a", "b", "counted")]
    tenants[0] |= {"keys": [key_hash("none")], "admin": True}
    served = launch_once.serve("-c", launch_once.file(model, tenants=tenants)).ready(500)
    served.engine = served.replicas()[0]["url"]
    return served


def test_its_trials_have_proven_replay_and_the_guard_of_media(served):
    assert not [text for text in served.status()["warnings"] if "The engine of" in text]


@pytest.mark.parametrize("kind", KINDS)
async def test_every_api_gives_it_streamed_and_not(served, kind):
    async def both_ways(api):
        body = request(api, **KINDS[kind])
        if kind == "free call":
            del body["tool_choice"]
            body["tools"][0].get("function", body["tools"][0]).pop("strict")
        return await streamed_and_whole(served.url, api, body)

    for streamed, whole in await asyncio.gather(*map(both_ways, PATHS)):
        text, reasoning, calls, tokens = whole
        assert streamed[1:] == whole[1:] and 0 < tokens <= KINDS[kind]["max_tokens"]
        assert not reasoning
        if "call" in kind:
            jsonschema.validate(calls[0], CITY)
        else:
            assert streamed[0] == text and text
        if kind == "schema":
            jsonschema.validate(json.loads(text), CITY)


@pytest.mark.parametrize("api", PATHS)
def test_only_its_owner_hits_a_tenants_prefix(served, api):
    body = request(api, f"{api}. " + "Nobody else is to know of this. " * 12, 1)
    body = {key: value for key, value in body.items() if not key.startswith("stream")}
    answers = [http(served.url + PATHS[api], body, f"sk-{name}")[2] for name in "aab"]
    hits = [bool(re.search(rb'"cache(d|_read_input)_tokens": ?[1-9]', one)) for one in answers]
    assert hits == [False, True, False]


@pytest.mark.parametrize("stream", [False, True])
def test_both_sdks_read_why_the_cache_was_missed(served, stream):
    rules, asked = f"Be brief, {stream}. " * 40, [{"role": "user", "content": "Hello."}]

    def response(system, id=None):
        options = {"prompt_cache_options": {"comparison_response_id": id}, "stream": stream}
        reply = served.sdk().responses.create(
            model="m", instructions=system, input=asked, max_output_tokens=2, **options
        )
        return list(reply)[-1].response if stream else reply

    def message(system, id=None):
        sdk = anthropic.Anthropic(base_url=served.url, api_key="none").messages
        body = {"model": "m", "system": system, "messages": asked, "max_tokens": 2}
        body["diagnostics"] = {"previous_message_id": id}
        if not stream:
            return sdk.create(**body)
        with sdk.stream(**body) as events:
            return events.get_final_message()

    first = response(rules)
    assert response(rules, first.id).prompt_cache_diagnostics.type == "cache_hit"
    told = response(f"It is 14:02. {rules}", first.id).prompt_cache_diagnostics
    assert told.reason == "input_changed" and told.cache_missed_tokens > 100
    first = message(rules)
    assert message(rules, first.id).diagnostics is None
    changed = message(f"It is 14:03. {rules}", first.id)
    assert changed.diagnostics.cache_miss_reason.type == "system_changed"


async def test_usage_is_the_engines_own_count(served):
    body = chat("Count.", max_tokens=5, ignore_eos=True)
    usage = json.loads(http(served.url + PATHS["chat"], body, "sk-counted")[2])["usage"]
    stream = http(served.url + PATHS["chat"], body | {"stream": True}, "sk-counted")[2]
    assert b"prompt_tokens" not in stream

    def counted():
        rows = json.loads(warmgate("usage", "--json").stdout)["usage"]
        return [row for row in rows if row["tenant"] == "counted" and row["requests"] == 2]

    [row] = served.wait(counted)
    assert (row["prompt_tokens"], row["completion_tokens"]) == (2 * usage["prompt_tokens"], 10)


def running(served):
    page = http(f"{served.engine}/metrics", key=served.token)[2]
    return [float(n) for n in re.findall(rb"vllm:num_requests_(?:running|waiting){.*} (.*)", page)]


async def test_the_engine_takes_a_higher_priority_first(served):
    assert given_to(served.replicas()[0]["parts"][0])[0]["scheduling_policy"] == "priority"
    sdk, ended = served.sdk(served.token).with_options(base_url=f"{served.engine}/v1"), []

    def ask(priority, tokens):
        more = {"extra_body": {"ignore_eos": True}, "extra_headers": {"X-Vllm-Priority": priority}}
        return sdk.chat.completions.create(**chat(), max_tokens=tokens, stream=True, **more)

    blockers = [ask("-1", 1000) for _ in range(SLOTS)]
    await until(lambda: running(served) == [SLOTS, 0], 60)
    waiting = []
    for priority in ("2", "1"):
        work = asyncio.to_thread(lambda p=priority: ended.append((p, list(ask(p, 2)))))
        waiting.append(asyncio.ensure_future(work))
        await until(lambda: running(served) == [SLOTS, len(waiting)], 60)
    blockers.pop().close()
    await asyncio.gather(*waiting)
    for blocker in blockers:
        blocker.close()
    assert [priority for priority, _ in ended] == ["1", "2"]
    await until(lambda: running(served) == [0, 0], 60)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_the_engine_gives_up_never_looks_whole(served, stream):
    body = {"input": "Go on.", "max_output_tokens": 1000, "ignore_eos": True, "stream": stream}
    url = served.engine + PATHS["responses"]
    asking = asyncio.ensure_future(asyncio.to_thread(http, url, body, served.token))
    await until(lambda: running(served) == [1, 0], 60)
    for path in ("pause?mode=abort&clear_cache=false", "resume"):
        assert http(f"{served.engine}/{path}", {}, served.token)[0] == 200
    status, _, answer = await asking
    assert status == (200 if stream else 500) and b'"completed"' not in answer


def test_the_guard_closes_every_route(served):
    paths = set(json.loads(http(f"{served.engine}/openapi.json", key=served.token)[2])["paths"])
    assert {"/invocations", "/pause", "/metrics"} <= paths
    for path in paths - {"/health"} | {"/warmgate/replay"}:
        assert http(served.engine + path)[0] == http(served.engine + path, {}, "sk-a")[0] == 401


def test_every_field_of_its_requests_has_been_decided_on(served):
    """A field that a new vLLM adds is for `gateway/request/steering.py`, or for the list."""
    spec = json.loads(http(f"{served.engine}/openapi.json", key=served.token)[2])
    bodies = str([route for path, route in spec["paths"].items() if path in FORWARDED])
    schemas = spec["components"]["schemas"]
    requests = [name for name in re.findall(r"schemas/(\w+)", bodies) if name.endswith("Request")]
    fields = {field for name in requests for field in schemas[name]["properties"]}
    listed = Path(__file__).with_name("request_fields.txt").read_text()
    assert "kv_transfer_params" in fields
    assert fields - set(re.sub("#.*", "", listed).split()) == set()
