"""Coverage-guided fuzzing of every parser that is ours. Needs `pip install atheris`.

python -m tests.fuzz TARGET [-max_total_time=60]
"""

import asyncio
import contextlib
import re
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["warmgate", "python_multipart"]):
    from bench.simulated_gateway import Clock, Outbox
    from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
    from tests.support.wire import read_answer
    from warmgate.engine.config.config_file import load_config
    from warmgate.engine.config.errors import FileError
    from warmgate.gateway.errors import Refusal
    from warmgate.gateway.request.summary import ReadOptions, summarize
    from warmgate.gateway.routes import FORWARDED
    from warmgate.gateway.server.headers import tolerate
    from warmgate.gateway.stream.events import EventSplitter, are_comments, is_cut_short
    from warmgate.gateway.stream.resume.resumption import Resumption
    from warmgate.gateway.stream.resume.shapes import CannotResume
    from warmgate.routing.balance.replica import Replica
    from warmgate.routing.balance.router import Router
    from warmgate.routing.balance.vllm_metrics import read_metrics
    from warmgate.routing.protocol import peer_messages as peer
    from warmgate.routing.schedule.scheduler import Scheduler


def pieces(data):
    size = data[-1] % 40 + 1 if data else 1
    return [data[at : at + size] for at in range(0, len(data), size)]


def answer(data):
    read_answer(pieces(data))
    read_answer(re.split(rb"(?<=\n\r\n)", data))


def events(data):
    splitter = EventSplitter()
    assert b"".join(map(splitter.feed, pieces(data))) + splitter.rest() == data
    is_cut_short(splitter.rest())
    assert not (are_comments(data) and re.search(rb"[\r\n]data", b"\n" + data))


def head(data):
    assert tolerate(data).endswith(data.partition(b"\r\n\r\n")[2])


def body(data):
    for path in ("/v1/chat/completions", "/v1/responses"):
        with contextlib.suppress(Refusal):
            summarize(FORWARDED[path], data, ReadOptions(b"", 0, 128))


def form(data):
    with contextlib.suppress(Refusal):
        kind, _, rest = data.partition(b"|")
        summarize(
            FORWARDED["/v1/audio/translations"],
            rest,
            ReadOptions(kind.decode(errors="replace").encode(), 0, 9),
        )


def metrics(data):
    peer.encode_batch([peer.Read("", read_metrics(data.decode(errors="replace"), 1))])


def resume(data):
    """A request, the first replica's events, and the second one's."""

    async def ask(path, document):
        if path == "/detokenize":
            return {"prompt": "".join(map(chr, document["tokens"]))}
        return {"tokens": list(map(ord, document.get("prompt", ""))), "max_model_len": 99}

    async def run(request, before, after):
        path = "/v1/" + "chat/" * (b"messages" in request) + "completions"
        resumption = Resumption(path, [request], True)
        resumption.transcript.recent.append(before)
        await resumption.read(1)
        if (
            resumption.ending() is None
            and type(step := await resumption.next_request(ask)) is tuple
        ):
            step[2].feed(after)

    work = run(*[*data.split(b"|", 2), b"", b""][:3])
    with contextlib.suppress(CannotResume, StopIteration):
        while True:
            work.send(None)


def peers(data):
    router = Router(Outbox(Clock(), None))
    router.replicas["r"] = replica = Replica("r", "r", 1)
    scheduler = Scheduler(router, lambda *_: [replica])
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        for message in peer.decode_batch(data):
            scheduler.hear("peer", message, 0)
    scheduler.drop_peer("peer", 0)
    assert replica.owned == replica.context_bytes == 0


def config(data):
    file = scratch / "file.yaml"
    file.write_bytes(data.replace(b"policy", b"_"))  # a policy's name would be imported
    with contextlib.suppress(FileError):
        msgspec.json.encode([model.flags for model in load_config(file).models])


SEEDS = {
    answer: [
        STREAM_HEAD + chunk(event("a")) * 2 + chunk(DONE) + END,
        b"HTTP/1.1 100 A\r\n\r\n" + whole(),
    ],
    events: [event("a") + b":\r\n\r\n"],
    head: [b"POST / HTTP/1.1\r\nUser-Agent: a\r\nuser-agent: b\r\n\r\n{}"],
    body: [
        b'{"model":"m","tools":[1],"system":"s","cache_salt":"x","messages":[{"role":"assistant",'
        b'"content":[{"type":"tool_result","content":[{"type":"image"},{"text":"\\ud83d"}]}]}]}',
        b'{"prompt":[[1,2],"a",{"content":[]}],"input":[{"type":"function_call","role":null}]}',
    ],
    form: [
        b'multipart/form-data; boundary=b|--b\r\nContent-Disposition: form-data; name="model"'
        b"\r\n\r\nm\r\n--b--\r\n"
    ],
    metrics: [
        b'vllm:cache_config_info{block_size="1",num_gpu_blocks="2"} 1\nvllm:num_requests_running 2'
    ],
    resume: [
        b'{"messages":[],"stop":["ab"],"temperature":0,"stream_options":{"include_usage":true}}|'
        + event("xy a")
        + b"|"
        + event("ab")
        + b'data: {"choices":[],"usage":{"completion_tokens":1}}\n\n',
        b'{"prompt":"p","min_tokens":2}|data: {"choices":[{"text":"a","finish_reason":null}]}\n\n|',
    ],
    peers: [
        peer.encode_batch(
            [
                peer.Began(1, "r", [1, 2], [3, 4], 1, True),
                peer.FirstToken(1),
                peer.Ended(1, 5),
                peer.Cached("r", [7], [8]),
                peer.Read("r", peer.Reading(9)),
                peer.QueueState("m", [peer.WaitingRequest("r", 0, 1, 1, 1, 0, 0)], 1, 1, 0, 0),
                peer.Stalled("r"),
                peer.Crashed(1, "r", 2, 0.5),
            ]
        )
    ],
    config: [path.read_bytes() for path in Path("examples").glob("*.yaml")]
    + [b"models: [&a {source: ~/a, env: {A: 1}, engine_args: {a: [!!int 1]}}, {<<: *a, name: b}]"],
}


async def main(target):
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], target)
    atheris.Fuzz()


if __name__ == "__main__":
    targets = {target.__name__: target for target in SEEDS}
    if sys.argv[1:2] == [] or sys.argv[1] not in targets:
        sys.exit(f"Name one of: {', '.join(targets)}")
    scratch = Path(tempfile.mkdtemp())
    asyncio.run(main(targets[sys.argv[1]]))
