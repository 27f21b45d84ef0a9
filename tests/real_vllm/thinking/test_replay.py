"""Reasoning, tool calls and schemas go on from another real engine, in every API."""

import asyncio
import json
import os
import re
import signal

import aiohttp
import jsonschema
import pytest

from tests.support.gateways import JSON, TOKEN
from tests.support.processes import http
from tests.support.recorded import meaning, notes_of, without_notes
from tests.support.thinking import (
    CALL,
    PATHS,
    assemble,
    request,
    schema_of,
    streamed_and_whole,
    without_names,
)
from tests.support.waiting import until
from warmgate.engine.node.guard.warmgate_replay import notes

pytestmark = pytest.mark.vllm
FRUITS = "Think. Name three fruits."
FREE_TOOL = [{"type": "function", "function": {"name": "save", "parameters": schema_of("city")}}]
# Each with the numbers of steps after which it is replayed. The last of all is -1.
EDGES = {
    "inside a character": (request("chat", "Repeat this. 日本語 🙂 café", 12), (2, 3, 5)),
    "a stop across the break": (request("chat", FRUITS, 12) | {"stop": "are three"}, (3, -1)),
    "hidden reasoning": (request("chat", FRUITS, 10) | {"include_reasoning": False}, (3, -1)),
    "a schema after reasoning": (request("chat", FRUITS, 30, schema=schema_of("a")), (3, 6, 9, -1)),
    "a call with no grammar": (request("chat", CALL, 30) | {"tools": FREE_TOOL}, (3, 22)),
}
FACTS = schema_of("city", "country", "river", "language", "food")
LONG = {
    "tool call": {"prompt": "Give facts about Paris.", "max_tokens": 120, "tool": FACTS},
    "schema": {"prompt": "Give facts about Paris as JSON.", "max_tokens": 120, "schema": FACTS},
    "reasoning": {"prompt": "Think about Paris, and list its sights.", "max_tokens": 44},
    "text": {"prompt": "Tell me a long story.", "max_tokens": 44},
}


@pytest.fixture(scope="module")
def served(serve_with):
    served = serve_with("round-robin")

    def replica():
        body = request("chat", "Is it your turn? " * 20, 1)
        return http(served.url + PATHS["chat"], body)[1]["x-warmgate-replica"]

    served.wait(lambda: (turns := [replica() for _ in range(4)]) == turns[:2] * 2 != turns[::-1])
    return served


@pytest.fixture
async def ask(served):
    """Asks one of the two engines itself, as a gateway would."""
    urls = [replica["url"] for replica in served.replicas()]

    async def ask(engine, body, earlier=b""):
        headers = JSON | {"Authorization": f"Bearer {TOKEN['WARMGATE_CLUSTER_TOKEN']}"}
        headers[notes.HEADER.decode()] = str(len(earlier))
        data = earlier + json.dumps(body).encode()
        async with session.post(urls[engine] + PATHS["chat"], data=data, headers=headers) as reply:
            return await reply.read()

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(120)) as session:
        yield ask


@pytest.mark.parametrize("api", PATHS)
async def test_reasoning_is_the_same_streamed_and_not(served, api):
    streamed, whole = await streamed_and_whole(served.url, api, request(api, FRUITS, 4))
    assert streamed == whole and whole[1] and not whole[0]


async def test_another_engine_writes_the_same_stream_from_the_notes(ask):
    async def check(name, body, cuts):
        first = await ask(0, body)
        steps = notes_of(first).splitlines(keepends=True)
        ends = range(1, len(steps) + 1)
        ends = (
            ends if os.environ.get("TEST_THOROUGH") else [ends[min(c, len(ends) - 1)] for c in cuts]
        )
        earlier = [b"".join(steps[:end]) for end in ends]
        seconds = await asyncio.gather(*(ask(1, body, one) for one in earlier))
        for one, second in zip(earlier, seconds, strict=True):
            assert meaning(without_notes(second)) == meaning(without_notes(first)), (name, one)
            assert ids_in(one + notes_of(second)) == ids_in(notes_of(first)), (name, one)

    await asyncio.gather(*(check(name, *edge) for name, edge in EDGES.items()))


def ids_in(noted):
    return [id for step in notes.read(noted, 2**20) for id in step.ids]


async def test_the_notes_decide_how_an_answer_begins(ask):
    sampled = request("chat", "Tell me a long story.", 6) | {"temperature": 2}
    first = await ask(0, sampled)
    assert meaning(without_notes(await ask(1, sampled, notes_of(first)))) == meaning(
        without_notes(first)
    )


async def test_bad_notes_fail_their_request_and_leave_the_engine_alone(ask):
    body = request("chat", "Hello", 2, schema=FACTS)
    for earlier in (b"[99999999]\n", b"[-1]\n", b'["a"]\n', b"{\n", b"[1000]\n", b"[1]\n" * 3):
        assert b'"error"' in await ask(0, body, earlier), earlier
    assert b'"finish_reason":"length"' in await ask(0, body)


def kind_of_last(events):
    """Of the text in the last of an SDK's events that has any."""
    for event in reversed(events[1:]):
        delta = event.chunk.choices[0].delta if event.type == "chunk" else None
        said = str(delta.model_dump(exclude_none=True).keys()) if delta else event.type
        if "reasoning" in said or "thinking" in said:
            return "reasoning"
        if "tool_calls" in said or "arguments" in said or "input_json" in said:
            return "tool call"
        if "content'" in said or said.endswith(("text", "text.delta")):
            return "text"


def resumed_streams(served):
    return float(re.search(rb'reason="resumed"} (.*)', http(f"{served.url}/metrics")[2])[1])


@pytest.mark.timeout(900)
async def test_kill_9_inside_each_kind_of_answer_in_each_api(served, ask):
    """Each request is sent twice. In turn, one copy goes to the engine that is to be killed."""
    bodies = {(api, kind): request(api, **asked) for kind, asked in LONG.items() for api in PATHS}
    bodies["responses", "sampled schema"] = bodies["responses", "schema"] | {"temperature": 1}
    for kind in ("tool call", "schema"):  # or the other answers would end while these compile
        await asyncio.gather(*(ask(at, bodies["chat", kind] | {"max_tokens": 1}) for at in (0, 1)))
    victim, answers, doomed, earlier = served.replicas()[0], {}, {}, resumed_streams(served)
    for name, body in bodies.items():
        for _ in range(2):
            answer = asyncio.ensure_future(assemble(served.url, name[0], body, seen := []))
            await until(lambda seen=seen, answer=answer: seen or answer.done(), 60)
            is_doomed = seen[0]["x-warmgate-replica"] == victim["id"]
            answers[*name, is_doomed] = answer
            doomed |= {name: seen} if is_doomed else {}
    assert doomed.keys() == bodies.keys()

    def are_all_inside():
        assert not any(answers[*name, True].done() for name in doomed), "one has ended too soon"
        return all(
            len(seen) > 6 and kind_of_last(seen) == ("text" if "schema" in kind else kind)
            for (_, kind), seen in doomed.items()
        )

    await until(are_all_inside, 400)
    os.kill(victim["parts"][0]["pid"], signal.SIGKILL)
    await asyncio.gather(*answers.values())

    for name in bodies:
        resumed, undisturbed = (answers[*name, copy].result() for copy in (True, False))
        if name[1] == "sampled schema":
            jsonschema.validate(json.loads(resumed["output"][0]["content"][0]["text"]), FACTS)
        else:
            assert without_names(resumed) == without_names(undisturbed), name
    assert resumed_streams(served) == earlier + len(bodies)
