"""A stream whose replica dies goes on from another. The engines are simulated."""

import asyncio
import contextlib
import json

import openai
import pytest
from aiohttp import web

from tests.support.breaking import ENGINE_DEAD, USAGE, Breaking, read
from tests.support.gateways import chat
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.engine.sim import text
from warmgate.engine.sim.batching import Hardware
from warmgate.engine.sim.engine import Engine
from warmgate.engine.sim.routes import Routes
from warmgate.gateway.stream.resume import transcript
from warmgate.gateway.stream.resume.continuation import Continuation
from warmgate.gateway.stream.resume.shapes import Answer
from warmgate.gateway.stream.resume.splice import Splice
from warmgate.gateway.stream.resume.token_runs import split

A_STRING = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
ABORT = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}\n\n'


@pytest.fixture
async def sim(rig):
    engine = Engine(Hardware(step_seconds=1e-5), 100_000)
    runner = web.AppRunner(Routes(engine, "m", [], False).app())
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    running = asyncio.create_task(engine.run())
    breaking = Breaking(rig, f"http://127.0.0.1:{runner.addresses[0][1]}")
    breaking.engine = engine
    yield breaking
    running.cancel()
    await runner.cleanup()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "body",
    [
        chat(max_tokens=5, **USAGE),
        chat(max_completion_tokens=3, stream=True, tools=[{"type": "function"}]),
        {"model": "m", "prompt": "Once", "max_tokens": 4, **USAGE},
        {"model": "m", "prompt": [text.to_ids(b"Once is.")], "max_tokens": 3, **USAGE},
    ],
    ids=["chat", "tools", "completion", "token ids"],
)
async def test_wherever_it_breaks_the_client_gets_the_same(sim, body, temperature):
    gateway, body = await sim.gateway(), body | {"temperature": temperature}
    undisturbed = await read(gateway, body)
    for cut in range(10):
        sim.cuts = [cut]
        assert await read(gateway, body) == undisturbed, cut
    assert await gateway.metric("requests_total", outcome="ok") == 11


async def test_the_default_length_holds_for_the_whole_answer(sim):
    gateway, body = await sim.gateway(), {"model": "m", "prompt": "Once", **USAGE}
    undisturbed, sim.cuts = await read(gateway, body), [5]
    assert await read(gateway, body) == undisturbed


async def test_a_long_stream_survives_three_deaths(sim):
    gateway, body = await sim.gateway(), chat(max_tokens=600, temperature=0, **USAGE)
    undisturbed, sim.cuts = await read(gateway, body), [250, 1, 200]
    assert await read(gateway, body) == undisturbed
    assert await gateway.metric("retries_total", reason="resumed") == 3


@pytest.mark.parametrize("keeps_stop", [False, True])
async def test_a_stop_that_spans_the_break_still_stops(sim, keeps_stop):
    gateway, body = await sim.gateway(), chat(max_tokens=30, **USAGE)
    words = (await read(gateway, body))["text"]
    body |= {"stop": [words[22:30]], "include_stop_str_in_output": keeps_stop}
    undisturbed = await read(gateway, body)
    for cut in range(2, 11):
        sim.cuts = [cut]
        assert await read(gateway, body) == undisturbed, cut


async def test_a_template_that_rewrites_the_answer_is_bypassed(sim, monkeypatch):
    def trimming(content):
        return str(content).strip()

    monkeypatch.setattr(text, "_text", trimming)
    gateway, body = await sim.gateway(), chat(max_tokens=8, **USAGE)
    undisturbed, sim.cuts = await read(gateway, body), [4]
    assert await read(gateway, body) == undisturbed
    assert "/v1/completions" in [seen.target for seen in sim.generations]
    sim.cuts = [4]
    with pytest.raises(openai.APIError, match="chat template"):
        await read(gateway, body | {"tools": [{"type": "function"}]})


async def test_an_engine_that_writes_another_overlap_is_asked_again(sim, monkeypatch):
    gateway, body = await sim.gateway(), chat(max_tokens=8, temperature=0, stop="!?", **USAGE)
    undisturbed, generate, calls = await read(gateway, body), text.generate, []

    def fickle(prompt, count):
        calls.append(prompt)
        return [" ???"] * count if len(calls) == 2 else generate(prompt, count)

    monkeypatch.setattr(text, "generate", fickle)
    sim.cuts = [4]
    assert await read(gateway, body) == undisturbed and len(calls) == 3


@pytest.mark.parametrize("farewell", [ENGINE_DEAD + DONE, ABORT + DONE], ids=["error", "abort"])
async def test_a_dying_engines_last_words_are_not_passed_on(sim, farewell):
    gateway, body = await sim.gateway(), chat(max_tokens=8, **USAGE)
    undisturbed, sim.cuts, sim.farewell = await read(gateway, body), [4], farewell
    assert await read(gateway, body) == undisturbed


async def test_a_living_engines_error_event_is_passed_on(gateway, engine):
    @engine.answers
    async def answer(seen):
        seen.send(STREAM_HEAD + chunk(event("a")) + chunk(ENGINE_DEAD) + chunk(DONE) + END)

    assert (await gateway.post(chat(stream=True))).body == event("a") + ENGINE_DEAD + DONE
    assert len(engine.seen) == 1


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"n": 2}, "`n`"),
        (
            {"response_format": A_STRING},
            "`response_format`",
        ),
        ({"logprobs": True}, "`logprobs`"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"tomorrows_field": 1}, "`tomorrows_field`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "more than text"),
    ],
)
async def test_other_requests_end_in_an_error_that_says_why(sim, fields, why):
    gateway, sim.cuts = await sim.gateway(), [3]
    with pytest.raises(openai.APIError, match=why):
        await read(gateway, chat(stream=True) | fields)
    assert len(sim.generations) == 1
    sim.cuts = [0]  # before its first event, any request can be sent again
    assert (await gateway.post(chat(stream=True) | fields)).body.endswith(DONE)


@pytest.mark.parametrize("delta", [{"tool_calls": [{"index": 0}]}, {"reasoning": "Hm"}])
async def test_tool_calls_and_reasoning_are_not_resumed(sim, delta):
    gateway, sim.cuts = await sim.gateway(), [2]
    sim.farewell = b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode()
    with pytest.raises(openai.APIError, match=next(iter(delta))):
        await read(gateway, chat(stream=True))


async def test_it_can_be_switched_off_and_what_is_kept_is_bounded(sim, monkeypatch):
    gateway, sim.cuts = await sim.gateway(settings={"resume": False}), [3]
    with pytest.raises(openai.APIError, match=r"gateway\.resume is off"):
        await read(gateway, chat(stream=True))
    monkeypatch.setattr(transcript, "MAX_PACKED_BYTES", 100)
    gateway, sim.cuts = await sim.gateway(), [300]
    with pytest.raises(openai.APIError, match="too long"):
        await read(gateway, chat(stream=True, max_tokens=400))


async def test_other_weights_do_not_finish_an_answer(sim):
    await sim.gateway()
    for number, upstream in enumerate(sim.upstreams):
        upstream.cards = [{"id": "m", "root": f"version-{number}"}]
    gateway, sim.cuts = await sim.rig.gateway(*sim.upstreams), [3]
    with pytest.raises(openai.APIError, match="No other replica"):
        await read(gateway, chat(stream=True))


async def test_a_resume_waits_for_room_like_any_request(sim):
    gateway = await sim.gateway(max_requests=1, policy="round-robin")
    undisturbed = await read(gateway, body := chat(max_tokens=8, **USAGE))
    busy = sim.upstreams[1]
    answer = busy.answer
    busy.holds()
    blocker = gateway.later()
    [held] = await until(lambda: busy.seen)
    busy.answer, sim.cuts = answer, [3]
    stream = asyncio.ensure_future(read(gateway, body))
    await until(lambda: gateway.queued)
    assert busy.seen == [held]
    held.send(whole())
    assert await stream == undisturbed and (await blocker).ok


def test_text_that_the_client_has_is_skipped_however_events_divide_it():
    answer = Answer()
    answer.read({"id": "first", "choices": [{"text": "a bro"}]})
    for pieces in ([" brown", "!"], [" ", "b", "rown!"], [" bro", "", "wn!"]):
        splice = Splice({}, False, answer, Continuation("", {}, 1, 1, None, " bro"))
        rest = Answer()
        for piece in pieces:
            sent = json.dumps({"id": "second", "choices": [{"text": piece}]}).encode()
            with contextlib.suppress(IndexError):
                rest.read(json.loads(transcript.data_of(splice.feed(b"data: %b\n\n" % sent))[0]))
        assert (rest.text, rest.head) == ("wn!", {"id": "first"})


def test_events_tell_where_tokens_end():
    tokens = ["The", " qu", "ick", "\n", "\n"]
    assert split(tokens, 0, False) == (tokens, "")
    assert split(["", *tokens], 0, True) == (tokens[:3], "\n\n")
    lagging = ["T", "he ", "qui", "c", "k"]  # as vLLM sends them under a `stop` of three characters
    assert split(lagging[:4], 2, True) == (["The", " qu"], "ic")
    assert split(lagging[:4], 2, False) == (["The", " qu", "ic"], "")


async def test_a_chat_without_a_limit_gets_none_on_the_other_route(sim, monkeypatch):
    monkeypatch.setattr(text, "_text", lambda content: str(content).strip())
    monkeypatch.setattr(sim.engine, "max_length", 50)
    gateway, sim.cuts = await sim.gateway(), [4]
    [usage] = (await read(gateway, chat(**USAGE)))["usage"]
    assert usage["total_tokens"] == 50


@pytest.mark.parametrize("opening", [b": ping\n\n", event("")], ids=["comment", "no text"])
async def test_a_stream_without_text_needs_no_tokenizer(rig, opening):
    dying, good = await rig.upstream(), await rig.upstream()
    gateway = await rig.gateway(dying, good, policy="round-robin")
    usage = {"prompt_tokens": 7, "completion_tokens": 1, "total_tokens": 8}
    last = b"data: %b\n\n" % json.dumps({"choices": [], "usage": usage}).encode()

    @dying.answers
    async def die(seen):
        seen.send(STREAM_HEAD + chunk(opening))
        seen.writer.close()

    @good.answers
    async def answer(seen):
        stream = STREAM_HEAD + chunk(event("Hi") + last + DONE) + END
        seen.send(whole(status=404) if "tokenize" in seen.target else stream)

    *_, said, counted, done = transcript.data_of((await gateway.post(chat(**USAGE))).body)
    assert json.loads(said)["choices"][0]["delta"] == {"content": "Hi"}
    assert (json.loads(counted)["usage"], done) == (usage, b"[DONE]")


@pytest.mark.parametrize("is_whole", [True, False])
async def test_a_last_event_without_its_empty_line(gateway, engine, is_whole):
    last = event("b").replace(b"null", b'"stop"')[: -2 if is_whole else -9]

    @engine.answers
    async def end_cleanly(seen):
        seen.send(STREAM_HEAD + chunk(event("a") + last) + END)

    rest = (await gateway.post(chat(stream=True))).body.removeprefix(event("a"))
    assert rest == last if is_whole else rest.startswith(b'data: {"error"')


@pytest.mark.parametrize(
    "fields", [{"seed": 1, "temperature": 1}, {"presence_penalty": 1, "temperature": 0}]
)
async def test_a_sampler_with_a_state_starts_again_and_is_compared(sim, fields):
    gateway, body = await sim.gateway(), chat(max_tokens=9, **USAGE, **fields)
    undisturbed, sim.cuts = await read(gateway, body), [4]
    assert await read(gateway, body) == undisturbed
    assert len({seen.body for seen in sim.generations}) == 1 and len(sim.generations) == 3
