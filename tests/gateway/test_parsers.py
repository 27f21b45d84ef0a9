"""Where the network cuts a message changes nothing, and no input breaks a parser."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.wire import read_answer
from warmgate.gateway.errors import Refusal
from warmgate.gateway.request.summary import ReadOptions, parse_json, summarize
from warmgate.gateway.routes import FORWARDED
from warmgate.gateway.stream import events
from warmgate.gateway.stream.events import EventSplitter
from warmgate.routing.balance.vllm_metrics import read_metrics

STREAM = event("é😀") + b"event: a\r\ndata: b\r\n\r\n: c\r\r" + DONE
KEYS = "model messages role content type text prompt input tools system cache_salt stream".split()
WORDS = st.sampled_from(["user", "assistant", "tool_result", "image_url", "\ud83d", *KEYS])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=5),
    max_leaves=25,
)


def cut(data, points):
    bounds = [0, *sorted({point % (len(data) + 1) for point in points}), len(data)]
    return [data[a:b] for a, b in itertools.pairwise(bounds) if a < b]


@pytest.mark.parametrize(
    ("sent", "body"),
    [
        (STREAM_HEAD + chunk(STREAM[:50]) + chunk(STREAM[50:]) + END, STREAM),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + whole(b'{"a":1}', 201), b'{"a":1}'),
        (b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + STREAM, STREAM),
    ],
    ids=["chunked", "length", "unframed"],
)
async def test_an_answer_cut_at_every_byte(sent, body):
    uncut = read_answer([sent])
    assert uncut.whole and uncut.body == body
    for point in range(1, len(sent)):
        assert read_answer([sent[:point], sent[point:]]) == uncut
    assert read_answer([bytes([byte]) for byte in sent]) == uncut


@given(st.lists(st.integers(), max_size=6), st.sets(st.integers(0, 9)))
async def test_reads_that_look_like_whole_chunks_are_not_taken_for_them(points, glued):
    """Whole chunks skip the parser. A chunk's own text may hold what looks like one."""
    decoy = chunk(event("decoy"))
    chunks = [
        event("a"),
        event("b"),
        b"data: " + decoy + b"\n\n",
        event("c")[:9],
        event("c")[9:],
        DONE,
    ]
    sent = STREAM_HEAD + b"".join(map(chunk, chunks)) + END
    edges = [*itertools.accumulate([len(STREAM_HEAD), *(len(chunk(one)) for one in chunks)])]
    edges += [sent.index(decoy), sent.index(decoy) + len(decoy), edges[1] + 4]
    answer = read_answer(cut(sent, [*points, *(e for n, e in enumerate(edges) if n not in glued)]))
    assert answer.whole and answer.body == b"".join(chunks)


async def test_a_stream_that_dies_at_every_byte_leaves_only_whole_events():
    pieces = [event("é😀"), event("data: [DONE]"), b"event: response.completed\ndata: {}\n\n"]
    sent = STREAM_HEAD + chunk(b"".join(pieces))
    for point in range(len(sent) - len(b"\r\n")):
        answer = read_answer([sent[:point]])
        assert not answer.whole
        assert answer.body in [b"".join(pieces[:count]) for count in range(4)]


@given(
    st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"a", b"data: x"])), st.lists(st.integers())
)
def test_the_splitter_passes_on_every_whole_event_and_no_more(parts, points):
    splitter, fed, passed = EventSplitter(), b"", b""
    for piece in cut(b"".join(parts), points):
        fed += piece
        passed += splitter.feed(piece)
        assert passed + splitter.rest() == fed
        assert (
            not passed or len(re.findall(rb"\r\n|\r|\n", re.search(rb"[\r\n]*\Z", passed)[0])) > 1
        )
        assert not re.search(rb"[^\r\n](?>\r\n|\r|\n){2}", splitter.rest())


def test_an_endless_event_is_not_held_for_ever(monkeypatch):
    monkeypatch.setattr(events, "MAX_HELD_BYTES", 10)
    splitter = EventSplitter()
    passed = splitter.feed(b"data: 0123456789\n")
    assert passed and splitter.torn
    assert passed + splitter.feed(b"\n") == b"data: 0123456789\n\n" and not splitter.torn


@given(st.dictionaries(WORDS, JSON), st.sampled_from(list(FORWARDED.values())))
def test_any_json_gives_a_summary_or_a_4xx(document, route):
    try:
        prompt = summarize(route, json.dumps(document).encode(), ReadOptions(b"", 0, 128)).prompt
    except Refusal as refusal:
        assert refusal.status == 400
    else:
        assert len(prompt.hashes) == len(prompt.ends) and prompt.ends == sorted(prompt.ends)


@pytest.mark.parametrize("opening,closing", [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("core", ["1", '"[[[["'])
def test_nesting_is_counted_exactly(opening, closing, core):
    def nested(depth):
        return f'{{"a":{opening * (depth - 1)}{core}{closing * (depth - 1)}}}'.encode()

    assert parse_json(nested(10), 10)
    for depth in (11, 2000, 200_000):
        with pytest.raises(Refusal, match="nesting = 10"):
            parse_json(nested(depth), 10)


def test_metrics_are_read_as_vllm_writes_them():
    page = (
        'vllm:num_requests_running{engine="0",model_name="a } 9"} 3.0\n'
        'vllm:num_requests_waiting{engine="0"} 2.0\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 2.0\n'
        "process_start_time_seconds 1.7e+09\n"
        'vllm:cache_config_info{block_size="32",num_cpu_blocks="None",num_gpu_blocks="364"} 1.0\n'
    )
    reading = read_metrics(page, owned=4)
    assert (reading.cache_tokens, reading.unowned, reading.started) == (11648, 1, 1.7e9)
    assert read_metrics(page.replace("364", "None"), 9).cache_tokens == 0
    assert read_metrics(page.replace("364", "1"), 9).cache_tokens == 0
    assert read_metrics(page.replace("3.0", "NaN"), 0).unowned == 2
