"""Stored responses, through OpenAI's SDK, against an engine that stores nothing."""

import asyncio
import json
import secrets

import openai
import pytest

from tests.support.dialects import compact, named
from tests.support.gateways import chat
from tests.support.stores import PASSWORD, TENANTS, A, B
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, whole
from tests.support.waiting import until
from warmgate.gateway import response_routes
from warmgate.gateway.request import stored
from warmgate.gateway.store import conversations
from warmgate.gateway.stream import response_meter

pytestmark = pytest.mark.slow
PATH = "/v1/responses"


def message(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"id": f"msg_{text[:9]}", "type": "message", "role": "assistant", "content": [part]}


def user(text):
    return {"role": "user", "content": text}


def response(text):
    """Always with the same id, as a client of vLLM can have it."""
    usage = {"input_tokens": 10, "output_tokens": 2}
    fields = {"status": "completed", "previous_response_id": None, "usage": usage}
    return {"id": "resp_engine", "object": "response", "output": [message(text)], **fields}


def events(answer):
    opening = answer | {"status": "in_progress", "output": [], "usage": None}
    return [
        named("response.created", response=opening, sequence_number=0),
        named("response.output_text.delta", delta="a", sequence_number=1),
        named("response.completed", response=answer, sequence_number=2),
    ]


async def respond(seen):
    """It says how many items it was given."""
    body = json.loads(seen.body)
    given = body.get("input") or ""
    answer = response(str(1 if isinstance(given, str) else len(given)))
    if body.get("stream"):
        seen.send(STREAM_HEAD + b"".join(map(chunk, events(answer))) + END)
    else:
        seen.send(whole(compact(answer)))


@pytest.fixture
async def engine(rig):
    (engine := await rig.upstream()).answer = respond
    return engine


@pytest.fixture
async def gateway(rig, engine, store_url):
    return await rig.gateway(engine, tenants=TENANTS, store=store_url, keep_days=1)


@pytest.fixture
async def plain(rig, engine):
    return await rig.gateway(engine, keep_days=1)


async def ask(gateway, text, previous=None, stream=False, key="sk-a", **fields):
    async with gateway.sdk(key) as sdk:
        fields |= {"previous_response_id": previous.id} if previous else {}
        answer = await sdk.responses.create(model="m", input=text, stream=stream, **fields)
        if not stream:
            return answer
        copies = [event.response async for event in answer if hasattr(event, "response")]
        assert len({(one.id, one.previous_response_id) for one in copies}) == 1
        return copies[-1]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chain_goes_on_through_any_gateway(rig, engine, gateway, store_url, stream):
    first = await ask(gateway, "one", stream=stream, instructions="Not carried over")
    await gateway.stop()
    others = [
        await rig.gateway(engine, tenants=TENANTS, store=store_url, keep_days=1) for _ in range(2)
    ]
    second = await ask(others[0], [user("two")], first, stream)
    third = await ask(others[1], "three", second, stream)
    sent = json.loads(engine.seen[-1].body)
    assert sent["input"] == [user("one"), message("1"), user("two"), message("3"), user("three")]
    assert not sent.keys() & {"previous_response_id", "instructions"}
    assert (third.previous_response_id, third.store) == (second.id, True)
    branch = await ask(others[0], "other", first, stream)
    assert branch.output_text == "3" and len({r.id for r in (first, second, third, branch)}) == 4
    assert await others[0].sdk("sk-a").responses.retrieve(third.id) == third


async def test_its_input_items_come_in_pages(gateway):
    call = {"type": "function_call_output", "call_id": "c", "output": "x", "id": "twice"}
    first = await ask(gateway, [call, call, {"role": "assistant", "content": "said"}])
    second = await ask(gateway, "two", first)
    items = gateway.sdk("sk-a").responses.input_items
    rising = [item async for item in items.list(second.id, order="asc", limit=2)]
    assert [item.type for item in rising] == ["function_call_output"] * 2 + ["message"] * 3
    assert [(i.content[0].type, i.content[0].text) for i in rising[2:]] == [
        ("output_text", "said"),
        ("output_text", "3"),
        ("input_text", "two"),
    ]
    page = await items.list(second.id)
    assert page.data == rising[::-1] and not page.has_more and page.last_id == "twice"
    for query in ("limit=0", "limit=101", "limit=x", "order=up", "after=nothing"):
        reply = await gateway.get(f"{PATH}/{second.id}/input_items?{query}", headers=A)
        assert (reply.status, reply.error["param"]) == (400, query.partition("=")[0])


async def test_another_tenant_cannot_tell_that_it_exists(gateway, engine):
    async def tried(id):
        replies = [
            await gateway.get(f"{PATH}/{id}", headers=B),
            await gateway.get(f"{PATH}/{id}/input_items", headers=B),
            await gateway.get(f"{PATH}/{id}", "DELETE", headers=B),
            await gateway.post({"model": "m", "previous_response_id": id}, PATH, B),
        ]
        return [(reply.status, reply.body) for reply in replies]

    id = (await ask(gateway, "secret")).id
    refusals = await tried(id)
    assert [status for status, _ in refusals] == [404, 404, 404, 400] and len(engine.seen) == 1
    for other in ("resp_none", f"{id}:a", "é" * 200):
        assert await tried(other) == refusals
    assert (await gateway.get(f"{PATH}/{id}")).status == 401
    assert (await gateway.get(f"{PATH}/{id}", headers=A)).status == 200


async def test_a_deleted_turn_is_gone_and_never_silently_left_out(gateway):
    first = await ask(gateway, "one")
    second = await ask(gateway, "two", first)
    deleted = await gateway.get(f"{PATH}/{first.id}", "DELETE", headers=A)
    assert json.loads(deleted.body) == {"id": first.id, "object": "response", "deleted": True}
    for method in ("GET", "DELETE"):
        assert (await gateway.get(f"{PATH}/{first.id}", method, headers=A)).status == 404
    left = await gateway.sdk("sk-a").responses.input_items.list(second.id)
    assert [item.content[0].text for item in left.data] == ["two"]
    for previous, why in ((first, "not found"), (second, f"{first.id} .* has been deleted")):
        with pytest.raises(openai.BadRequestError, match=why) as raised:
            await ask(gateway, "three", previous)
        assert raised.value.code == "previous_response_not_found"


async def test_it_expires(rig, engine, store_url):
    gateway = await rig.gateway(engine, store=store_url, keep_days=0.2 / 86400)
    first = await ask(gateway, "one")

    async def is_gone():
        return (await gateway.get(f"{PATH}/{first.id}")).status == 404

    await until(is_gone)


@pytest.mark.parametrize("stream", [False, True])
async def test_store_false_keeps_nothing(plain, stream):
    first = await ask(plain, "one")
    second = await ask(plain, "two", first, stream, store=False)
    assert (second.output_text, second.previous_response_id, second.store) == ("3", first.id, False)
    alone = await ask(plain, "one", stream=stream, store=False)
    for one in (second, alone):
        assert (await plain.get(f"{PATH}/{one.id}")).status == 404


async def test_a_chain_takes_room_in_proportion_and_stays_warm(rig, valkey):
    engines = [await rig.upstream() for _ in range(3)]
    for engine in engines:
        engine.answer = respond
    gateways, last = await rig.peers(2, *engines, store=valkey.url, keep_days=1), None
    for turn in range(20):
        last = await ask(gateways[turn % 2], secrets.token_urlsafe(4000), last)
    room = sum(map(valkey.client.memory_usage, valkey.client.keys("warmgate:[rt]*")))
    assert 20 * 4000 < room < 20 * 8000
    assert sorted(len(engine.seen) for engine in engines) == [0, 0, 20]


@pytest.mark.parametrize(
    "input", [b'"\\ud83d \xc3\xa9"', b'[ {"role":"user","content":"a","n":18446744073709551617} ]']
)
async def test_what_vllm_accepts_is_kept_as_it_was(plain, engine, input):
    body = b'{"model":"m", "input": %b}' % input
    id = json.loads((await plain.post(body, PATH)).body)["id"]
    assert engine.seen[0].body == body
    await plain.post({"model": "m", "previous_response_id": id}, PATH)
    given, again = json.loads(input), json.loads(engine.seen[1].body)["input"]
    assert again == [*([user(given)] if isinstance(given, str) else given), message("1")]
    assert (await plain.get(f"{PATH}/{id}/input_items")).status == 200


async def test_a_large_conversation(plain, engine):
    first = await ask(plain, text := secrets.token_hex(2**20))
    assert (await ask(plain, "two", first)).output_text == "3"
    assert json.loads(engine.seen[1].body)["input"][0] == user(text)


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"previous_response_id": 7}, 400, "invalid_type"),
        ({"input": {"role": "user"}}, 400, "invalid_type"),
        ({"background": True}, 400, "not_supported"),
        ({"input": "x" * 2**24}, 413, "conversation_too_large"),
    ],
)
async def test_refusals(plain, engine, fields, status, code):
    reply = await plain.post({"model": "m", **fields}, PATH)
    assert (reply.status, reply.error["code"], engine.seen) == (status, code, [])


async def test_a_conversation_and_an_answer_are_bounded(rig, engine, monkeypatch):
    gateway = await rig.gateway(engine, keep_days=1, body_bytes=3000)
    first = await ask(gateway, "x" * 2000)
    with pytest.raises(openai.APIStatusError, match="body_bytes = 3000"):
        await ask(gateway, "x" * 2000, first)
    monkeypatch.setattr(response_meter, "MAX_BYTES", 100)
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="A stored response is limited"):
            await ask(gateway, "x", stream=stream)


async def test_without_the_setting_the_error_names_it(rig, engine):
    gateway = await rig.gateway(engine)
    assert (await ask(gateway, "one")).id == "resp_engine"
    with pytest.raises(openai.BadRequestError, match=r"responses\.keep_days"):
        await ask(gateway, "one", store=True)
    for reply in (
        await gateway.post({"model": "m", "previous_response_id": "resp_engine"}, PATH),
        await gateway.get(f"{PATH}/resp_engine"),
    ):
        assert reply.status == 400 and "responses.keep_days" in reply.error["message"]
    assert not rig.state_folder.exists()


async def test_an_engines_error_passes_as_it_is(plain, engine):
    @engine.answers
    async def _(seen):
        seen.send(whole(b'{"error":{"message":"Its own words"}}', 400))

    reply = await plain.post({"model": "m", "input": "a"}, PATH)
    assert (reply.status, reply.error["message"]) == (400, "Its own words")


async def test_while_the_store_is_away_only_who_needs_it_is_refused(rig, engine, valkey):
    gateway = await rig.gateway(engine, store=valkey.url, keep_days=1)
    first = await ask(gateway, "one")
    valkey.kill()
    for reply in (
        await gateway.post({"model": "m", "input": "a", "stream": True}, PATH),
        await gateway.post({"model": "m", "previous_response_id": first.id, "store": False}, PATH),
        await gateway.get(f"{PATH}/{first.id}"),
        await gateway.get(f"{PATH}/{first.id}", "DELETE"),
    ):
        assert (reply.status, reply.error["code"]) == (503, "store_unavailable")
        assert reply.headers["Retry-After"] and PASSWORD not in reply.body.decode()
    assert len(engine.seen) == 1
    assert (await ask(gateway, "one", store=False)).output_text == "1"
    assert (await gateway.post(chat())).status == (await gateway.get("/readyz")).status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("comes_back", [False, True])
async def test_no_answer_ends_before_it_is_stored(
    rig, engine, valkey, monkeypatch, stream, comes_back
):
    monkeypatch.setattr(stored, "_PATIENCE_SECONDS", 20 * comes_back)
    gateway = await rig.gateway(engine, store=valkey.url, keep_days=1)
    engine.holds()
    asking = asyncio.ensure_future(ask(gateway, "one", stream=stream))
    await until(lambda: engine.seen)
    valkey.kill()
    await respond(engine.seen[0])
    if comes_back:
        await until(lambda: not gateway.load)
        assert not asking.done()
        valkey.start()
        assert (await gateway.get(f"{PATH}/{(await asking).id}")).status == 200
    else:
        with pytest.raises(openai.APIError, match="The store that keeps responses") as raised:
            await asking
        assert stream or raised.value.status_code == 503


async def test_tokens_flow_and_only_the_end_waits(plain, engine):
    engine.holds()
    opening = asyncio.ensure_future(plain.open({"model": "m", "input": "a", "stream": True}, PATH))
    await until(lambda: engine.seen)
    created, delta, completed = events(response("1"))
    engine.seen[0].send(STREAM_HEAD + chunk(created + delta))
    reply = await opening
    await reply.content.readuntil(delta)
    for piece in (chunk(completed[:40]), chunk(completed[40:]), chunk(DONE), END):
        engine.seen[0].send(piece)
        await asyncio.sleep(0.002)  # so that each most likely arrives alone
    last, done, _ = (await reply.read()).split(b"\n\n")
    assert last.startswith(b"event: response.completed\ndata: {") and done == DONE.strip()


async def test_calls_of_the_engines_own_tools_are_not_sent_back_to_it(plain, engine):
    calls = [{"type": kind, "id": kind} for kind in ("mcp_call", "web_search_call")]
    answer = response("x") | {"output": [*calls, message('It was an "mcp_call".')]}

    @engine.answers
    async def _(seen):
        seen.send(whole(compact(answer)))

    await ask(plain, "two", await ask(plain, "one"))
    assert json.loads(engine.seen[1].body)["input"] == [
        user("one"),
        answer["output"][2],
        user("two"),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"conversation": "conv_1"},
        {"prompt": {"id": "pmpt_1"}},
        {"context_management": [{"type": "compaction"}]},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "compaction", "encrypted_content": "x"}]},
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
        {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]},
    ],
)
async def test_what_refers_to_state_that_nobody_keeps_is_refused(plain, engine, fields):
    reply = await plain.post({"model": "m", "input": "a"} | fields, PATH)
    assert (reply.status, reply.error["code"]) == (400, "not_supported")
    assert reply.error["param"] in fields and not engine.seen


async def test_one_tenant_cannot_fill_the_store(rig, engine, valkey):
    valkey.client.config_set("maxmemory", "8mb")
    gateway = await rig.gateway(engine, tenants=TENANTS, store=valkey.url, keep_days=1)

    async def store(headers):
        return await gateway.post(
            {"model": "m", "input": secrets.token_hex(300_000)}, PATH, headers
        )

    replies = await asyncio.gather(*(store(A) for _ in range(30)))
    assert {r.error["code"] if r.error else "" for r in replies} == {"", "storage_exceeded"}
    engine.seen.clear()
    assert (await store(A)).status == 429 and not engine.seen
    assert (await store(B)).ok


async def test_a_large_input_is_listed_in_slices(plain):
    stored_one = await ask(plain, [user("a")] * 5000)
    found = await conversations.read_conversation(
        plain.inner.store.backend, "default", stored_one.id
    )
    listing, turns = asyncio.create_task(response_routes._input_items(found)), 0
    while not listing.done():
        turns += await asyncio.sleep(0, 1)
    assert turns >= 5 and len(listing.result()) == 5000
