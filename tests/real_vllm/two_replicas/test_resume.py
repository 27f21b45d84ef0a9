"""Streams go on from another real engine. Every shape in gateway/resume/shapes.py is tried here."""

import asyncio
import json
import os
import signal

import openai
import pytest

from tests.support.breaking import USAGE, Breaking, read
from tests.support.models import CHAT_MODEL
from warmgate.gateway.stream.resume import shapes

pytestmark = pytest.mark.vllm
STORY = [{"role": "user", "content": "List five fruits, with a sentence on each."}]
CHAT = {"model": CHAT_MODEL, "messages": STORY, "temperature": 0, "max_tokens": 12, **USAGE}
COMPLETION = {"model": CHAT_MODEL, "prompt": "The capital of Fra", "temperature": 0, **USAGE}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
EXACT = {
    "chat": CHAT | {"max_tokens": 20},
    "completion": COMPLETION,
    "token ids": COMPLETION | {"prompt": [504, 3575, 282], "max_tokens": 8, "echo": False},
    "stop": COMPLETION | {"prompt": "1, 2, 3,", "stop": [" 6, 7", "never"], "max_tokens": 30},
    "kept stop": COMPLETION
    | {"prompt": "1, 2, 3,", "stop": ", 5, 6", "include_stop_str_in_output": True},
    "no limit": CHAT | {"max_tokens": None, "stop_token_ids": [42]},  # a colon
    "tools": CHAT | {"tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": False},
    "the rest": CHAT
    | {"messages": [{"role": "user", "content": [{"type": "text", "text": "Name a river."}]}]}
    | {"max_tokens": None, "max_completion_tokens": 12, "min_tokens": 12, "ignore_eos": True}
    | {"repetition_penalty": 1.2, "logit_bias": {"30": -50}, "stop_token_ids": [49000], "n": 1}
    | {"user": "u", "metadata": {"a": "b"}, "store": False, "cache_salt": "s", "priority": 0}
    | {"chat_template_kwargs": {"a": 1}, "response_format": {"type": "text"}, "logprobs": False},
}
SAMPLED = CHAT | {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.05, "ignore_eos": True}
REPEATED = {
    "seed": SAMPLED | {"seed": 3},
    "penalties": CHAT | {"presence_penalty": 1.5, "frequency_penalty": 1.5},
}


@pytest.fixture
def wire(rig, served):
    """Two replicas that are one real engine, behind a wire that breaks."""
    return Breaking(rig, served.url, CHAT_MODEL)


def test_every_field_that_is_resumed_is_tried():
    tried = {name for body in (*EXACT.values(), *REPEATED.values()) for name in body}
    assert shapes._ANY_VALUE | shapes._CHAT | shapes._ONLY.keys() <= tried


@pytest.mark.parametrize("name", EXACT)
async def test_a_greedy_stream_is_the_same_as_an_undisturbed_one(wire, name):
    gateway = await wire.gateway()
    undisturbed = await read(gateway, EXACT[name])
    for cut in map(int, os.environ.get("TEST_CUTS", "3 6").split()):
        wire.cuts = [cut]
        assert await read(gateway, EXACT[name]) == undisturbed, cut
    assert await gateway.metric("retries_total", reason="resumed")


@pytest.mark.parametrize("name", REPEATED)
async def test_a_sampler_with_a_state_gives_the_undisturbed_answer(wire, name):
    gateway = await wire.gateway()
    undisturbed, wire.cuts = await read(gateway, REPEATED[name]), [7]
    assert await read(gateway, REPEATED[name]) == undisturbed
    assert not [seen for seen in wire.generations if b"continue" in seen.body]


async def test_a_sampled_stream_goes_on_from_its_own_text(wire):
    gateway, wire.cuts = await wire.gateway(), [7]
    resumed = await read(gateway, SAMPLED)
    [begun] = [
        json.loads(s.body)["messages"][1:] for s in wire.generations if b"continue" in s.body
    ]
    assert resumed["text"].startswith(begun[0]["content"])


async def test_kill_9_in_the_middle_of_a_stream(served):
    client = served.sdk(kind=openai.AsyncOpenAI)

    async def stream(kill_at=None):
        pieces = []
        reply = await client.chat.completions.create(**CHAT | {"max_tokens": 60})
        [replica] = served.replicas(id=reply.response.headers["x-warmgate-replica"])
        async for piece in reply:
            pieces.append(piece)
            if len(pieces) == kill_at:
                os.kill(replica["parts"][0]["pid"], signal.SIGKILL)
        assert len({piece.id for piece in pieces}) == 1
        text = "".join(piece.choices[0].delta.content or "" for piece in pieces[:-1])
        return text, pieces[-1].usage.prompt_tokens, pieces[-1].usage.completion_tokens

    assert await stream() == await stream(kill_at=20)
    await asyncio.to_thread(served.wait, lambda: any(r["last_failure"] for r in served.replicas()))
