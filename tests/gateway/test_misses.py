"""Each cause of a miss, with the turns of a conversation at different gateways."""

import copy
import itertools
import json

import anthropic
import pytest

from tests.support.explained import record_of, settled, sim, text
from tests.support.gateways import CHAT, chat
from tests.support.tenants import as_, tenant
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.routing import misses
from warmgate.routing.protocol.peer_messages import Turn

TOOL = {"name": "look", "description": "Looks. " * 50}
SCHEMA = {"type": "object", "properties": {}}


class Client:
    """It sends to each gateway in turn, and asks the next for the record."""

    def __init__(self, gateways):
        self.gateways, self._next = gateways, itertools.cycle(gateways)

    async def miss(self, body, path=CHAT, headers=None):
        gateway = next(self._next)
        self.reply = await gateway.post(body, path, headers)
        await settled(self.gateways)
        [other] = [one for one in self.gateways if one is not gateway]
        self.record = await record_of(other, self.reply, headers)
        return (miss := self.record["cache_miss"]) and (miss["reason"], miss["message"])


@pytest.fixture
async def client(rig):
    return Client(await rig.peers(2, await sim(rig), await sim(rig, "other")))


def spelled(api, system, turns, tools, model="m", **fields):
    messages = chat(system, *turns)["messages"]
    if api == "chat":
        tools = [{"type": "function", "function": one | {"parameters": SCHEMA}} for one in tools]
        body = {"messages": messages, "max_tokens": 2}
    elif api == "responses":
        tools = [one | {"type": "function", "parameters": SCHEMA} for one in tools]
        body = {"instructions": system, "input": messages[1:], "max_output_tokens": 2}
    else:
        tools = [one | {"input_schema": SCHEMA} for one in tools]
        body = {"system": system, "messages": messages[1:], "max_tokens": 2}
    return body | {"model": model} | ({"tools": tools} if tools else {}) | fields


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_each_change_is_named(client, api, stream):
    path, turns = CHAT if api == "chat" else f"/v1/{api}", [text(100) for _ in range(7)]
    parts = {"system": text(), "turns": turns, "tools": [TOOL], "stream": stream}

    async def miss(**changes):
        parts.update(changes)
        turns.extend([text(20), text(20)])
        return await client.miss(spelled(api, **parts), path)

    assert await miss() == ("new", None)
    assert await miss() is None and client.record["cache_missed_tokens"] == 0
    assert await miss(system=f"It is 14:02. {parts['system']}") == ("system_changed", None)
    missed = client.record["cache_missed_tokens"]
    assert missed > 1000
    assert missed == await client.gateways[0].metric(
        "cache_missed_tokens_total", reason="system_changed"
    )
    assert await miss(tools=[TOOL, TOOL | {"name": "find"}]) == ("tools_changed", None)
    assert await miss(tools=[]) == ("tools_changed", None)
    turns[6] = text(100)
    assert await miss() == ("messages_changed", 7 if api == "chat" else 6)
    assert await miss(model="other") == ("model_changed", None)
    assert await miss() is None
    assert turns[0][:20] not in json.dumps(client.record)


async def test_a_prefix_that_has_left_the_cache_is_evicted(rig):
    client = Client(await rig.peers(2, await sim(rig, cache_tokens=3000)))
    first = [text(), text()]
    await client.miss(chat(*first, max_tokens=1))
    for _ in range(3):
        await client.miss(chat(text(), text(), max_tokens=1))
    assert await client.miss(chat(*first, "a", "b", max_tokens=1)) == ("evicted", None)
    assert client.record["cache_missed_tokens"] > 1000


@pytest.mark.parametrize(
    ("details", "miss"), [({"cached_tokens": 0}, ("evicted", None)), (None, None)]
)
async def test_the_engines_count_decides_only_where_it_gives_one(rig, engine, details, miss):
    client, turns = Client(await rig.peers(2, engine)), [text(), text()]
    usage = {"prompt_tokens": 1500, "completion_tokens": 1, "prompt_tokens_details": details}

    @engine.answers
    async def answer(seen):
        seen.send(whole(json.dumps({"usage": usage}).encode()))

    await client.miss(chat(*turns))
    assert await client.miss(chat(*turns, "a", "b")) == miss


async def test_a_prefix_on_a_full_replica_is_elsewhere(rig):
    engines = [await sim(rig), await sim(rig)]
    gateways = await rig.peers(2, *engines, max_requests=1)
    turns = [text(), text()]
    first = await gateways[0].post(chat(*turns, max_tokens=1))
    await settled(gateways)
    async with gateways[0].open(chat(turns[0], "Go on.", max_tokens=90_000, stream=True)) as stream:
        assert stream.headers["x-warmgate-replica"] == first.headers["x-warmgate-replica"]
        await until(lambda: gateways[1].load)
        reply = await gateways[1].post(chat(*turns, "a", "b", max_tokens=1))
    record = await record_of(gateways[0], reply)
    assert record["cache_miss"] == {"reason": "elsewhere", "message": None}


@pytest.mark.parametrize(
    "header", ["X-Session-ID", "x-claude-code-session-id", "session-id", "session_id", "thread-id"]
)
async def test_a_name_holds_a_conversation_together_whose_first_message_changes(client, header):
    system, named = text(), {header: "one"}
    assert await client.miss(chat(system, text(), max_tokens=1), headers=named) == ("new", None)
    assert await client.miss(chat(system, text(), max_tokens=1), headers=named) == (
        "messages_changed",
        1,
    )
    assert await client.miss(chat(system, text(), max_tokens=1), headers={header: "two"}) == (
        "new",
        None,
    )


async def test_an_agents_side_requests_do_not_blur_its_main_thread(client):
    named, turns = {"x-claude-code-session-id": "s"}, [text(), text()]
    await client.miss(chat(*turns, max_tokens=1), headers=named)
    await client.miss(chat("Write a title.", "For this.", max_tokens=1), headers=named)
    helper = named | {"x-claude-code-agent-id": "helper"}
    assert await client.miss(chat(text(), text(), max_tokens=1), headers=helper) == ("new", None)
    assert await client.miss(chat(*turns, "a", "b", max_tokens=1), headers=named) is None


async def test_a_request_that_failed_is_no_turn(client):
    turns = [text(), text()]
    assert await client.miss(chat(*turns, max_tokens=10**7)) is None
    assert client.record["error_code"] == "engine_refused"
    assert await client.miss(chat(*turns, max_tokens=1)) == ("new", None)
    await client.miss(chat("Another system text.", turns[1], max_tokens=10**7))
    assert await client.miss(chat(*turns, "a", "b", max_tokens=1)) is None


async def test_a_plain_prompt_has_no_messages_to_name(client):
    start, rest = text(), text()
    for prompt, miss in ((rest, "new"), (rest + text(), None), (text(), "messages_changed")):
        body = {"model": "m", "prompt": start + prompt, "max_tokens": 1}
        assert await client.miss(body, "/v1/completions") == (miss and (miss, None))


async def test_a_tenant_learns_nothing_of_anothers_prompts(rig):
    tenants = [tenant("a"), tenant("b")]
    client = Client(await rig.peers(2, await sim(rig), tenants=tenants, store="none"))
    body = spelled("messages", text(), [text()], [])
    await client.miss(body, "/v1/messages", as_("a") | {"X-Session-ID": "s"})
    asking = {"diagnostics": {"previous_message_id": json.loads(client.reply.body)["id"]}}
    guess = copy.deepcopy(body) | asking | {"system": "Is it this?"}
    assert await client.miss(guess, "/v1/messages", as_("b") | {"X-Session-ID": "s"}) == (
        "new",
        None,
    )
    told = json.loads(client.reply.body)["diagnostics"]
    assert told == {"cache_miss_reason": {"type": "previous_message_not_found"}}


def test_the_conversations_are_bounded(monkeypatch):
    monkeypatch.setattr(misses, "MOST_BYTES", 100_000)
    known = misses.Conversations()
    for key in range(1000):
        known.add(Turn("", (key, -1), "m", bytes(9500), 1))
    assert sum(bool(known.last("", (key,))) for key in range(1000)) == 9


@pytest.mark.parametrize("keep_days", [None, 1])
@pytest.mark.parametrize("stream", [False, True])
async def test_openais_sdk_reads_the_diagnostics(rig, stream, keep_days):
    gateways = await rig.peers(2, await sim(rig), await sim(rig, "other"), keep_days=keep_days)
    each, parts = itertools.cycle(gateways), {"system": text(), "turns": [text()], "tools": [TOOL]}

    async def ask(id, **changes):
        options = {"prompt_cache_options": {"comparison_response_id": id}}
        async with next(each).sdk() as sdk:
            body = spelled("responses", **parts | changes, stream=stream) | options
            reply = await sdk.responses.create(**body)
            return [event async for event in reply][-1].response if stream else reply

    first = await ask(None)
    assert first.prompt_cache_diagnostics is None
    assert (await ask(first.id)).prompt_cache_diagnostics.type == "cache_hit"
    assert (await ask("resp_x")).prompt_cache_diagnostics.type == "comparison_response_not_found"
    for reason, changes in (
        ("input_changed", {"system": text()}),
        ("tools_changed", {"tools": []}),
        ("model_changed", {"model": "other"}),
        ("reasoning_effort_changed", {"reasoning": {"effort": "low"}}),
    ):
        told = (await ask(first.id, **changes)).prompt_cache_diagnostics
        assert (told.type, told.reason) == ("cache_miss", reason)
        type(told).model_validate(told.to_dict())
        assert (
            0
            <= told.cache_missed_tokens
            <= told.comparison_reusable_tokens
            <= first.usage.input_tokens
        )


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_sdk_reads_the_diagnostics(client, stream):
    each = itertools.cycle(client.gateways)
    parts = {"system": text(), "turns": [text()], "tools": [TOOL]}

    async def ask(id, **changes):
        body = spelled("messages", **parts | changes, diagnostics={"previous_message_id": id})
        async with anthropic.AsyncAnthropic(base_url=next(each).url, api_key="none") as sdk:
            if not stream:
                return await sdk.messages.create(**body)
            async with sdk.messages.stream(**body) as events:
                return await events.get_final_message()

    first = await ask(None)
    assert first.diagnostics is None
    assert (await ask(first.id, turns=[*parts["turns"], "a", "b"])).diagnostics is None
    assert (await ask("msg_x")).diagnostics.cache_miss_reason.type == "previous_message_not_found"
    for reason, changes in (
        ("system_changed", {"system": text()}),
        ("tools_changed", {"tools": []}),
        ("messages_changed", {"turns": [text()]}),
        ("model_changed", {"model": "other"}),
    ):
        told = (await ask(first.id, **changes)).diagnostics.cache_miss_reason
        assert told.type == reason and 300 < told.cache_missed_input_tokens < 2500


async def test_diagnostics_of_the_wrong_type_are_refused(client):
    body = spelled("messages", "a", ["b"], [], diagnostics={"previous_message_id": 7})
    reply = await client.gateways[0].post(body, "/v1/messages")
    assert reply.status == 400 and "previous_message_id" in reply.error["message"]
