"""Whatever an unknown vLLM hands to our middleware, a request that replays nothing is answered."""

import json
from types import SimpleNamespace

import pytest

from warmgate.engine.node.guard.warmgate_replay import middleware, notes
from warmgate.engine.node.guard.warmgate_replay.generation import can_replay
from warmgate.engine.node.guard.warmgate_replay.trial import Problems

PROMPT = {"type": "token", "prompt_token_ids": [1]}
USUAL = {"n": 1, "logprobs": None, "prompt_logprobs": None, "bad_words": [], "extra_args": None}
USUAL |= {"presence_penalty": 0, "frequency_penalty": 0, "seed": None, "temperature": 1}
PARAMS = SimpleNamespace(
    output_kind=SimpleNamespace(name="DELTA"), structured_outputs=None, **USUAL
)
EVENTS = b"data: a\n\ndata: a\n\n"


def output(finish_reason=None):
    choice = SimpleNamespace(token_ids=[7], finish_reason=finish_reason, stop_reason=None)
    return SimpleNamespace(outputs=[choice], num_cached_tokens=0, num_cache_creation_tokens=0)


async def answer(monkeypatch, outputs, call, problem="", is_stream=True):
    """The status and the body that a server like vLLM's gives through the middleware."""

    async def generate(prompt=None, params=None):
        for one in outputs:
            yield one

    async def tasks():
        return ["generate"]

    async def trial(engine):
        return Problems(problem)

    engine, sent = SimpleNamespace(generate=generate, get_supported_tasks=tasks), []

    async def server(scope, receive, send):
        if scope["type"] == "http":
            kind = b"text/event-stream" if is_stream else b"application/json"
            start = {"type": "http.response.start", "status": 200}
            results = call(engine.generate)
            if not is_stream:
                assert [one async for one in results]
            await send(start | {"headers": [(b"content-type", kind)]})
            async for _ in results:
                await send({"type": "http.response.body", "body": EVENTS[:9], "more_body": True})
            await send({"type": "http.response.body", "body": b""})

    async def send(message):
        sent.append(message)

    monkeypatch.setattr(middleware, "find_problems", trial)
    app, state = middleware.Replay(server), SimpleNamespace(engine_client=engine)
    await app({"type": "lifespan", "app": SimpleNamespace(state=state)}, None, None)
    scope = {"type": "http", "method": "POST", "path": "/", "headers": [(notes.HEADER, b"0")]}
    await app(scope, None, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


def as_today(generate):
    return generate(PROMPT, PARAMS)


async def test_a_known_engines_stream_is_noted(monkeypatch):
    _, body = await answer(monkeypatch, [output(), output()], as_today)
    assert b"".join(body.split(notes.MARK)[::2]) == EVENTS and b"[7]\n" in body


@pytest.mark.parametrize(
    ("outputs", "call", "problem"),
    [
        ([object(), object()], as_today, ""),
        ([output(), output()], lambda generate: generate(PROMPT, object()), ""),
        ([output(), output()], lambda generate: generate(prompt=PROMPT, params=PARAMS), ""),
        ([output(), output()], as_today, "its trial has failed"),
    ],
)
async def test_an_unknown_engines_stream_passes_as_it_is(monkeypatch, outputs, call, problem):
    assert await answer(monkeypatch, outputs, call, problem) == (200, EVENTS)


async def test_an_abort_is_an_error_even_where_nothing_can_be_replayed(monkeypatch):
    status, body = await answer(monkeypatch, [output("abort")], as_today, "why", is_stream=False)
    assert status == 500 and "gave this answer up" in json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    ("changes", "can"),
    [
        ({"seed": 1, "temperature": 0}, True),
        ({"seed": 1}, False),
        ({"presence_penalty": 0.5, "temperature": 0}, False),
        ({"frequency_penalty": 0.5}, False),
        ({"thinking_token_budget": 9}, False),
    ],
)
def test_a_sampler_with_a_state_of_its_own_is_not_replayed(changes, can):
    assert can_replay(PROMPT, SimpleNamespace(**vars(PARAMS) | changes)) == can
