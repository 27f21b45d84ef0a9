"""Two replicas of a real model, through Ray and the gateway, to the real SDKs."""

import asyncio
import itertools
import json
import re
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.models import CHAT_MODEL
from tests.support.processes import http

pytestmark = pytest.mark.vllm
DASHBOARD = Path(__file__).parents[3] / "deploy/monitoring/dashboard.json"
GREEDY = {"model": CHAT_MODEL, "temperature": 0}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def both_ways(served):
    """The gateway, and an engine asked directly."""
    return [(served.url, "none"), (served.replicas()[0]["url"], served.token)]


def same_both_ways(both_ways, ask):
    through, direct = (ask(openai.OpenAI(base_url=f"{u}/v1", api_key=k)) for u, k in both_ways)
    assert through == direct
    return through


def test_the_phases_and_the_printed_request(served):
    assert re.search(r"-0  waiting.*-0  downloading.*-0  loading.*-0  ready", served.output, re.S)
    request = re.search(r"curl .*?'\n", served.output, re.S)[0]
    assert json.loads(subprocess.check_output(request, shell=True))["choices"]


async def test_chats_spread_and_each_stays_where_its_cache_is(served):
    client = served.sdk(kind=openai.AsyncOpenAI)

    async def hold_chat(topic):
        messages, turns = [{"role": "system", "content": "You answer in few words. " * 20}], []
        for question in (f"Tell me about {topic}. " * 30, "Tell me more.", "And why?"):
            messages.append({"role": "user", "content": question})
            raw = await client.chat.completions.with_raw_response.create(
                **GREEDY, messages=messages, max_tokens=8
            )
            answer = raw.parse()
            messages.append(answer.choices[0].message.model_dump())
            turns.append((raw.headers["x-warmgate-replica"], answer.usage))
        return turns

    chats = await asyncio.gather(
        *map(hold_chat, ["cats", "ships", "Rome", "bread", "rain", "chess"])
    )
    assert {turns[0][0] for turns in chats} == {replica["id"] for replica in served.replicas()}
    for turns in chats:
        assert len({replica for replica, _ in turns}) == 1
        for (_, earlier), (_, later) in itertools.pairwise(turns):
            assert later.prompt_tokens_details.cached_tokens >= earlier.prompt_tokens - 32


def test_the_status_and_the_dashboard_find_the_engines_figures(served):
    def figures():
        assert served.sdk().chat.completions.create(**GREEDY, messages=QUESTION, max_tokens=1)
        found = json.loads(http(f"{served.url}/status.json")[2])["figures"]
        return found["hit_rate"] and found["first_token_seconds"] and found

    assert 0 < served.wait(figures)["hit_rate"] < 1
    names = set(re.findall(r"vllm:\w+", DASHBOARD.read_text()))
    for replica in served.replicas():
        page = http(f"{served.url}/metrics/engines/{replica['id']}")[2].decode()
        assert names and names <= set(re.findall(r"^(vllm:\w+){", page, re.M))


async def test_sync_and_async_streamed_and_not(served):
    now, later = served.sdk(), served.sdk(kind=openai.AsyncOpenAI)
    assert [model.id for model in now.models.list()] == [CHAT_MODEL]
    assert (await later.models.retrieve(CHAT_MODEL)).id == CHAT_MODEL
    chat = {**GREEDY, "messages": QUESTION, "max_tokens": 6}
    plain = {**GREEDY, "prompt": "Once upon a", "max_tokens": 6}
    chats = {
        now.chat.completions.create(**chat).choices[0].message.content,
        (await later.chat.completions.create(**chat)).choices[0].message.content,
        "".join(
            p.choices[0].delta.content for p in now.chat.completions.create(**chat, stream=True)
        ),
        "".join(
            [
                p.choices[0].delta.content
                async for p in await later.chat.completions.create(**chat, stream=True)
            ]
        ),
    }
    plains = {
        now.completions.create(**plain).choices[0].text,
        (await later.completions.create(**plain)).choices[0].text,
        "".join(p.choices[0].text for p in now.completions.create(**plain, stream=True)),
        "".join(
            [p.choices[0].text async for p in await later.completions.create(**plain, stream=True)]
        ),
    }
    assert len(chats) == len(plains) == 1 and chats.pop() and plains.pop()


def test_tool_calls(both_ways):
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    choice = {"type": "function", "function": {"name": "weather"}}

    def ask(client):
        answer = client.chat.completions.create(
            **GREEDY, messages=QUESTION, tools=[tool], tool_choice=choice, max_tokens=80
        )
        [call] = answer.choices[0].message.tool_calls
        return call.function.name, json.loads(call.function.arguments)

    assert same_both_ways(both_ways, ask) == ("weather", {"city": "Paris"})


def test_structured_output_and_logprobs(both_ways):
    def ask(client):
        [choice] = client.chat.completions.create(
            **GREEDY,
            messages=QUESTION,
            max_tokens=30,
            logprobs=True,
            response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}},
        ).choices
        return json.loads(choice.message.content), [one.token for one in choice.logprobs.content]

    assert same_both_ways(both_ways, ask)[0] == {"city": "Paris"}


def test_the_responses_api(both_ways):
    def ask(client):
        request = {**GREEDY, "input": QUESTION, "max_output_tokens": 16}
        events = client.responses.create(**request, stream=True)
        return client.responses.create(**request).output_text, [event.type for event in events]

    text, events = same_both_ways(both_ways, ask)
    assert text and "response.output_text.delta" in events


def test_the_anthropic_sdk(both_ways):
    def ask(url, key):
        messages = anthropic.Anthropic(base_url=url, auth_token=key).messages
        request = {"model": CHAT_MODEL, "messages": QUESTION}
        greedy = {**request, "max_tokens": 6, "extra_body": {"temperature": 0}}
        with messages.stream(**greedy) as stream:
            text = stream.get_final_text()
        assert text and text == messages.create(**greedy).content[0].text
        return text, messages.count_tokens(**request).input_tokens

    assert ask(*both_ways[0]) == ask(*both_ways[1])


def test_tokenize_and_the_engines_own_errors(both_ways):
    for path, body in (
        ("/tokenize", {"prompt": "Hello"}),
        ("/detokenize", {"tokens": [19556]}),
        ("/v1/chat/completions", {"messages": "wrong"}),
    ):
        through, direct = (http(url + path, body, key) for url, key in both_ways)
        assert (through[0], through[2]) == (direct[0], direct[2]) and through[0] in (200, 400)


def test_no_route_of_an_engine_answers_without_the_token(both_ways):
    url, token = both_ways[1]
    paths = set(json.loads(http(f"{url}/openapi.json", key=token)[2])["paths"]) | {"/docs"}
    assert {"/invocations", "/tokenize", "/metrics", "/health"} <= paths
    for path in paths - {"/health"}:
        assert http(url + path)[0] == http(url + path, {}, "wrong")[0] == 401
    assert http(f"{url}/health")[0] == 200


def test_no_prompt_and_no_token_is_in_an_engines_log(served):
    http(f"{served.url}/v1/chat/completions", {"messages": QUESTION, "max_tokens": "wrong"})
    for replica in served.replicas():
        log = served.ask("logs", replica["id"], "--lines", 100_000).stdout
        assert "POST /v1/chat/completions" in log and 'GET /metrics HTTP/1.1" 200' not in log
        assert served.token not in log and "weather in Paris" not in log
