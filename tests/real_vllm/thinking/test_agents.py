"""Agents on two real engines, behind two gateways and a real Valkey or Redis."""

import itertools
import json
import os
import random
import re
import signal
from typing import Annotated
from urllib.request import Request, urlopen

import agents
import openai
import pydantic
import pytest

from bench.agents import SPELLINGS
from tests.support.gateways import TOKEN, chat
from tests.support.processes import WARMGATE, http
from tests.support.thinking import PATHS
from tests.support.waiting import free_port, wait_for
from warmgate.cli.bench.trace import words

pytestmark = pytest.mark.vllm
ROUNDS = 4
Word = Annotated[str, pydantic.Field(max_length=24)]


@pytest.fixture(scope="module")
def served(serve_with, shared_valkey):
    return serve_with("prefix", store=shared_valkey.url, responses={"keep_days": 1})


@pytest.fixture(scope="module")
def ports(served, launch_once):
    """Of the two gateways, in turn."""
    port, controller = free_port(), f"http://127.0.0.1:{served.control_port}"
    launch_once.start(WARMGATE, "gateway", "--controller", controller, "--port", port, env=TOKEN)
    for one in (served.port, port):
        wait_for(lambda one=one: b"warmgate_peers 1" in http(f"http://127.0.0.1:{one}/metrics")[2])
    return itertools.cycle([served.port, port])


def ask(ports, api, body, **headers):
    """What the gateway has decided, and the prompt's tokens that the engine has found cached."""
    body = body | {"model": "m", "max_output_tokens" if api == "responses" else "max_tokens": 1}
    headers |= {"Content-Type": "application/json", "x-warmgate-explain": "1"}
    url = f"http://127.0.0.1:{next(ports)}{PATHS[api]}"
    with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=120) as reply:
        decision, usage = (
            json.loads(reply.headers["x-warmgate-decision"]),
            json.load(reply)["usage"],
        )
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return decision, details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


@pytest.mark.thorough
def test_each_dialect_keeps_the_hits_of_plain_chat(ports):
    def cached_tokens(name, api, spell):
        found = 0
        for turn, agent in itertools.product(range(3), range(4)):
            system, *texts = (words(64, (name, agent, n)) for n in range(2 * turn + 2))
            body = spell(system, texts, pick)
            body.pop("thinking", None)  # its budget would have to be under max_tokens
            found += ask(ports, api, body)[1]
        return found

    pick = random.Random(0)
    plain = cached_tokens("plain", "chat", lambda system, texts, _: chat(system, *texts))
    assert plain > 4 * (2 + 4) * 48
    for api, spell in SPELLINGS.items():
        assert cached_tokens(api.name, api.name.lower(), spell) >= 0.95 * plain, api


def test_a_named_session_stays_warm_where_its_hashes_part(ports):
    def has_heard_the_end(port):
        page = http(f"http://127.0.0.1:{port}/metrics")[2]
        return set(re.findall(rb"warmgate_replica_requests{.*} (.*)", page)) == {b"0.0"}

    def turn(session, number):
        body = chat(f"{number} [unread]{words(256, session)}")
        answer = ask(ports, "chat", body, **{"X-Session-ID": f"s{session}"})
        wait_for(lambda: all(map(has_heard_the_end, [next(ports), next(ports)])))
        return answer

    for session in range(5):
        first, second = turn(session, 0), turn(session, 1)
        assert second[0]["chosen"] == first[0]["chosen"] and second[1] > 200
        assert second[0]["candidates"][0]["cached_tokens"] > 50


def test_usage_corrects_what_a_template_that_drops_reasoning_makes_us_expect(ports):
    def expected_and_found(number):
        call = {"id": "a", "type": "function", "function": {"name": "run", "arguments": "{}"}}
        turn = [
            {"role": "user", "content": f"Task {number}."},
            {"role": "assistant", "reasoning": words(64, ("why", number)), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": words(320, ("found", number))},
        ]
        ask(ports, "chat", {"messages": turn})
        decision, found = ask(
            ports, "chat", {"messages": [*turn, {"role": "user", "content": "?"}]}
        )
        return decision["candidates"][0]["cached_tokens"], found

    expected, found = zip(*map(expected_and_found, range(5)), strict=True)
    assert max(found) <= 32 and expected[0] > 300 and expected[-1] < 0.7 * expected[0], expected


async def test_a_loop_of_tool_calls_outlives_an_engine(served, ports):
    bodies, answers, calls = [], [], []

    async def take_turns(request):
        request.url = request.url.copy_with(port=next(ports))
        bodies.append(request.content)

    async def note_replica(response):
        answers.append(response.headers["x-warmgate-replica"])

    @agents.function_tool
    def save(city: Word, country: Word, river: Word, food: Word) -> str:
        calls.append(city)
        return f"Step {len(calls)} is saved. " + "Now give facts about another city. " * 12

    def stop_at_last(context, results):
        return agents.ToolsToFinalOutputResult(len(calls) == ROUNDS, "done")

    hooks = {"request": [take_turns], "response": [note_replica]}
    client = openai.AsyncOpenAI(
        base_url="http://127.0.0.1/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(event_hooks=hooks),
    )
    agent = agents.Agent(
        "worker",
        tools=[save],
        model=agents.OpenAIResponsesModel("m", client),
        # So small a model calls a tool only when it must.
        model_settings=agents.ModelSettings(temperature=0, tool_choice="save", max_tokens=160),
        reset_tool_choice=False,
        tool_use_behavior=stop_at_last,
    )
    agents.set_tracing_disabled(True)
    pids = {replica["id"]: replica["parts"][0]["pid"] for replica in served.replicas()}
    run = agents.Runner.run_streamed(
        agent, "Give facts about Paris.", auto_previous_response_id=True
    )
    killed = None
    async for event in run.stream_events():
        is_call = getattr(getattr(event, "data", None), "type", "").endswith("arguments.delta")
        if is_call and len(calls) == 2 and not killed:
            os.kill(pids[killed := answers[-1]], signal.SIGKILL)
    assert killed and len(calls) == ROUNDS and run.final_output == "done"
    assert all(b'"previous_response_id":"resp_' in body for body in bodies[1:])
    assert not any(b"Step 1 " in body for body in bodies[2:])  # each turn is sent only once
    assert answers[:3] == [killed] * 3 and answers[3] != killed
    usages = [response.usage for response in run.raw_responses]
    assert usages[3].input_tokens_details.cached_tokens > usages[2].input_tokens - 32
    pages = (http(f"http://127.0.0.1:{next(ports)}/metrics")[2] for _ in range(2))
    assert any(b'reason="resumed"} 1' in page for page in pages)
