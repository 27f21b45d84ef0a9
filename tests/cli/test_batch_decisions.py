"""The parts of `warmgate batch` that need no socket."""

import contextlib
import gzip
import itertools
import json
import random

import pytest

from tests.support.gateways import CHAT, chat
from warmgate.cli.batch.lines import BadLine, parse_line, read_lines
from warmgate.cli.batch.output import Output
from warmgate.cli.batch.records import Response
from warmgate.cli.batch.verdict import Reply, Verdict, judge, judge_by_probe, read_retry_after
from warmgate.cli.batch.window import Window
from warmgate.cli.batch.worklist import Worklist
from warmgate.cli.failure import BadUsage


def line(id="a", body=None, **fields):
    fields = {"custom_id": id, "method": "POST", "url": CHAT, "body": body or chat()} | fields
    return json.dumps(fields, ensure_ascii=False)


def read(tmp_path, data):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    with open(path, "rb") as file:
        return list(read_lines(file))


@pytest.fixture
def worklist_of():
    with contextlib.ExitStack() as stack:

        def make(*lines):
            worklist = stack.enter_context(contextlib.closing(Worklist()))
            worklist.add(itertools.starmap(parse_line, enumerate(lines, 1)))
            return worklist

        yield make


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = [line("é", chat("one\u2028line 🙂")), line("b")]
    found = read(tmp_path, newline.join(["", lines[0], " \t", lines[1]]).encode(encoding))
    assert found == [parse_line(2, lines[0]), parse_line(4, lines[1])]
    assert json.loads(found[0].body) == chat("one\u2028line 🙂")


def test_bad_bytes_cost_only_their_line(tmp_path):
    lines = [line("a").encode(), line("b", chat("é")).encode("cp1252"), line().encode("utf-8-sig")]
    first, second, third = read(tmp_path, b"\n".join(lines))
    assert first.body == third.body and second.number == 2 and "as UTF-8" in second.problem
    whole, cut = read(tmp_path, f"{line()}\n{line()}".encode("utf-16")[:-1])
    assert whole.body and isinstance(cut, BadLine)
    with pytest.raises(BadUsage, match="Unpack"):
        read(tmp_path, gzip.compress(lines[0]))


@pytest.mark.parametrize(
    ("text", "custom_id", "problem"),
    [
        (line()[:-1], None, "not JSON"),
        (f"[{line()}]", None, "not a JSON object"),
        ("[" * 100_000, None, "nested too deeply"),
        (line(7), None, "in quotes"),
        (line(method="GET"), "a", "POST"),
        (line(body="hi"), "a", "body"),
        *(
            (line(url=url), "a", "a path on the gateway")
            for url in [None, "", "v1/x", "http://a.invalid/", "//a.invalid", "@a.invalid", ":1/x"]
        ),
        *((line(url=url), "a", "a path") for url in ["/../x", "/%2e%2e/x", "/x\n", "/x y"]),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_bad_line_says_what_is_wrong(text, custom_id, problem):
    found = parse_line(3, text)
    assert (found.number, found.custom_id) == (3, custom_id) and problem in found.problem


def test_a_body_keeps_its_order_and_numbers_but_not_its_stream():
    body = {"z": 2**70, "a": 0.1, "stream": True, "stream_options": {}}
    assert parse_line(1, line(body=body)).body == b'{"z":%d,"a":0.1}' % 2**70


def test_common_prefixes_are_neighbours_at_every_depth(worklist_of):
    cases = list(itertools.product("mn", "abc", "xyz", "123"))
    random.Random(0).shuffle(cases)
    lines = [line(m + s + d + q, chat(s * 600, d * 3000 + q, model=m)) for m, s, d, q in cases]
    order = [request.custom_id for request in worklist_of(*lines).open_requests()]
    runs = [len(list(itertools.groupby(id[:depth] for id in order))) for depth in (1, 2, 3, 4)]
    assert runs == [2, 6, 18, 54]


def test_an_output_that_is_cut_at_any_byte_is_completed(tmp_path, worklist_of):
    def finish():
        worklist = worklist_of(line("é"), line("b"))
        with contextlib.closing(Output(path)) as output:
            output.resume(worklist, retry_failed=False)
            for request in worklist.open_requests():
                output.write(request.custom_id, request.digest, Response(200, "r", {"a": "\n"}))
        return path.read_bytes()

    path = tmp_path / "out.jsonl"
    whole = finish()
    assert whole.count(b"\n") == 2
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert finish() == whole, size


def refusal(status, code):
    return Reply(status, {"error": {"message": "No.", "code": code}})


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (Reply(200, {}), Verdict.DONE),
        (refusal(404, "model_not_found"), Verdict.DONE),
        (refusal(422, "request_kills_engines"), Verdict.DONE),
        (refusal(429, "queue_seconds_exceeded"), Verdict.BUSY),
        (Reply(429), Verdict.BUSY),
        (refusal(503, "not_ready"), Verdict.AWAY),
        (refusal(429, "insufficient_quota"), Verdict.STOP),
        (refusal(429, "storage_exceeded"), Verdict.STOP),
        (refusal(403, "host_not_allowed"), Verdict.STOP),
        (refusal(503, "body_not_parsed"), None),
        (Reply(404, {"detail": "Not Found"}), None),
        (Reply(200), None),
        (Reply(), None),
    ],
)
def test_what_follows_a_reply(reply, verdict):
    assert judge(reply) is verdict


def test_a_probe_tells_a_bad_request_from_a_bad_gateway():
    models = Reply(200, {"data": []})
    assert judge_by_probe(Reply(502), Reply(502)) is Verdict.AWAY
    assert judge_by_probe(Reply(), Reply()) is Verdict.AWAY
    assert judge_by_probe(Reply(502), models) is Verdict.FAULT
    assert judge_by_probe(Reply(413), models) is Verdict.DONE
    assert judge_by_probe(Reply(404), Reply(404)) is Verdict.STOP


def test_retry_after_is_seconds_or_a_date():
    headers = ["2", "Thu, 01 Jan 1970 00:01:00 GMT", "inf", "nan", "-1", "soon", ""]
    assert [read_retry_after(one, 15) for one in headers] == [2, 45, 3600, *[None] * 4]


def sizes_against(window, places, now, rounds=40):
    """The server answers `places` requests at once, each in a second. The others queue."""
    sizes = []
    for _ in range(rounds):
        sizes.append(size := window.size)
        for _ in range(2 * size):
            window.answered(now := now + 1 / min(size, places))
    return sizes[-10:], now


@pytest.mark.parametrize("places", [16, 50, 256])
def test_the_window_fills_a_server_and_follows_its_growth(places):
    window = Window(1024, 0)
    sizes, now = sizes_against(window, places, 0)
    assert places <= min(sizes) < 2 * places and max(sizes) < 4 * places
    assert min(sizes_against(window, 10_000, now, 20)[0]) == 1024


def test_refusals_that_come_together_shrink_the_window_once():
    window = Window(1024, 0)
    for _ in range(16):
        window.refused(sent_at=0, now=1)
    assert window.size == 10
    for now in range(2, 20):
        window.refused(sent_at=now, now=now + 0.5)
    assert window.size == 1 and min(sizes_against(window, 64, 20)[0]) == 64
