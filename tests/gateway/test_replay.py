"""Streams of every API and kind go on through a real gateway. The engines play real recordings."""

import json

import anthropic
import openai
import pytest

from tests.support.recorded import (
    CELLS,
    NOTED_HEAD,
    cell,
    events_of,
    meaning,
    notes_of,
    without_notes,
)
from tests.support.thinking import assemble, without_names
from tests.support.upstreams import END, STREAM_HEAD, chunk, whole
from warmgate.engine.node.guard.warmgate_replay import notes
from warmgate.gateway.stream.resume import seam, transcript

HEADER = notes.HEADER.decode()
SAMPLED = {"temperature": 1}


class Playing:
    """Each request that arrives, at either replica, gets the next of `answers`."""

    def __init__(self, rig):
        self.rig, self.answers, self.seen = rig, [], []

    async def gateway(self, *answers, **options):
        self.answers = list(answers)
        upstreams = [await self.rig.upstream() for _ in range(2)]
        for upstream in upstreams:
            upstream.answers(self._answer)
        return await self.rig.gateway(*upstreams, **options)

    async def _answer(self, seen):
        if "tokenize" in seen.target:
            return seen.send(whole(status=404))
        self.seen.append(seen)
        self.answers.pop(0)(seen)


@pytest.fixture
def playing(rig):
    return Playing(rig)


def plays(stream, count=None, last_words=b""):
    """All of it, or so many events, after which the engine dies."""

    def answer(seen):
        head = NOTED_HEAD if notes_of(stream + last_words) else STREAM_HEAD
        seen.send(head + b"".join(map(chunk, events_of(stream)[:count])))
        if count is None or last_words:
            seen.send((last_words and chunk(last_words)) + END)
        else:
            seen.writer.close()

    return answer


def replays(recorded):
    def answer(seen):
        length = int(seen.headers[HEADER])
        assert length and json.loads(seen.body[length:])["stream"]
        events = events_of(recorded.replay(seen.body[:length]))
        seen.send(NOTED_HEAD + b"".join(map(chunk, events)) + END)

    return answer


def half_of(stream, **options):
    return plays(stream, len(events_of(stream)) // 2, **options)


@pytest.mark.parametrize("name", CELLS)
async def test_the_sdks_put_together_one_answer_of_a_sampled_stream(playing, name):
    recorded, api = cell(name), name.split()[0]
    first = recorded.first
    gateway = await playing.gateway(plays(first), half_of(first), replays(recorded))
    body = recorded.body | SAMPLED
    undisturbed = await assemble(gateway.url, api, body)
    resumed = await assemble(gateway.url, api, body)
    assert without_names(resumed) == without_names(undisturbed)
    assert resumed["id"] == undisturbed["id"]
    assert playing.seen[2].body.endswith(playing.seen[1].body)
    assert await gateway.metric("retries_total", reason="resumed") == 1


@pytest.mark.parametrize("name", ["chat tool call", "responses reasoning", "messages schema"])
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1, "seed": 5}])
async def test_a_stock_engine_is_asked_to_repeat_what_it_can(playing, name, fields):
    recorded = cell(name)
    gateway = await playing.gateway(half_of(recorded.stock), plays(without_notes(recorded.second)))
    reply = await gateway.post(recorded.body | fields, recorded.path)
    assert meaning(reply.body) == meaning(recorded.stock)
    assert playing.seen[0].body == playing.seen[1].body


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_an_answer_that_cannot_be_had_again_ends_in_the_apis_error(playing, api):
    recorded, other = cell(f"{api} tool call"), cell(f"{api} text").stock
    stock = without_notes(recorded.first)
    gateway = await playing.gateway(half_of(stock), half_of(stock), plays(other))
    errors = openai.APIError, anthropic.APIError
    with pytest.raises(errors, match="its tokens could not be replayed"):
        await assemble(gateway.url, api, recorded.body | SAMPLED)
    with pytest.raises(errors, match="another replica wrote a different answer"):
        await assemble(gateway.url, api, recorded.body)
    assert len(playing.seen) == 3


async def test_a_sampled_stream_that_has_said_nothing_is_sent_again(playing):
    recorded = cell("messages text")
    gateway = await playing.gateway(plays(recorded.stock, 1), plays(without_notes(recorded.second)))
    reply = await gateway.post(recorded.body | SAMPLED, recorded.path)
    assert meaning(reply.body) == meaning(recorded.stock)


async def test_an_older_replica_that_cannot_replay_is_asked_to_repeat(playing):
    recorded = cell("responses tool call")
    gateway = await playing.gateway(
        half_of(recorded.first), lambda seen: seen.send(whole(status=400)), plays(recorded.stock)
    )
    reply = await gateway.post(recorded.body, recorded.path)
    assert meaning(reply.body) == meaning(recorded.stock)


async def test_an_answer_that_the_engine_gives_up_goes_on(playing):
    recorded, aborted = cell("responses text"), notes.MARK + notes.ABORTED + notes.MARK
    gateway = await playing.gateway(half_of(recorded.first, last_words=aborted), replays(recorded))
    reply = await gateway.post(recorded.body | SAMPLED, recorded.path)
    assert meaning(reply.body) == meaning(recorded.stock)


async def test_a_tool_that_the_engine_runs_is_not_run_again(playing):
    recorded = cell("responses tool call")
    stream = recorded.first.replace(b'"type":"function_call"', b'"type":"mcp_call"')
    gateway = await playing.gateway(half_of(stream))
    assert b"holds a `mcp_call`" in (await gateway.post(recorded.body, recorded.path)).body


async def test_only_the_gateway_asks_for_notes_and_only_where_it_can_use_them(playing):
    recorded = cell("chat text")
    gateway = await playing.gateway(plays(recorded.first), lambda seen: seen.send(whole()))
    reply = await gateway.post(recorded.body, headers={HEADER: "7"})
    assert reply.body == without_notes(recorded.first) and HEADER not in reply.headers
    await gateway.post(recorded.body | {"stream": False}, headers={HEADER: "7"})
    gateway = await playing.gateway(plays(recorded.stock), settings={"resume": False})
    await gateway.post(recorded.body)
    assert [seen.headers.getall(HEADER, None) for seen in playing.seen] == [["0"], None, None]


async def test_notes_count_towards_what_is_kept(playing, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_PACKED_BYTES", 10_000)
    recorded = cell("chat text")
    hidden_reasoning = notes.MARK + notes.write(notes.Step([1])) * 5000
    stream = recorded.first.replace(notes.MARK, hidden_reasoning, 1)
    gateway = await playing.gateway(half_of(stream))
    body = (await gateway.post(recorded.body)).body
    assert b"too long" in body and b"[1]" not in body


async def test_a_client_is_not_left_in_silence_while_its_answer_is_repeated(playing, monkeypatch):
    monkeypatch.setattr(seam, "_KEEP_ALIVE_SECONDS", 0)
    recorded = cell("messages reasoning")
    events = events_of(recorded.stock)

    def repeats_the_start(seen):
        seen.send(STREAM_HEAD + chunk(events[0]))

    gateway = await playing.gateway(half_of(recorded.stock), repeats_the_start)
    async with gateway.open(recorded.body, recorded.path) as reply:
        had = await reply.content.readuntil(b": resuming\n\n")
        playing.seen[1].send(b"".join(map(chunk, events[1:])) + END)
        assert meaning(had + await reply.read()) == meaning(recorded.stock)


@pytest.mark.parametrize("weights", [b"old", b"new"])
async def test_a_stream_goes_on_only_with_the_adapter_that_began_it(playing, weights):
    def with_digest(answer, digest):
        def named(seen):
            line, send = b"OK\r\nx-warmgate-adapter-digest: %b\r\n" % digest, seen.send
            seen.send = lambda data: send(data.replace(b"OK\r\n", line, 1))
            answer(seen)

        return named

    recorded = cell("chat text")
    answers = with_digest(half_of(recorded.first), b"old"), with_digest(replays(recorded), weights)
    reply = await (await playing.gateway(*answers)).post(recorded.body | SAMPLED)
    assert "x-warmgate-adapter-digest" not in reply.headers
    if weights == b"old":
        assert meaning(reply.body) == meaning(recorded.stock)
    else:
        assert b"adapter's files have changed" in reply.body and b"[DONE]" not in reply.body
