"""The middleware that loads adapters inside an engine, around a server that acts as vLLM does."""

import asyncio
import json
import shutil
import threading
from dataclasses import asdict
from pathlib import Path

import pytest

from tests.support.adapters import write_adapter
from tests.support.models import CHAT_MODEL
from tests.support.waiting import until
from warmgate.engine.node.guard.warmgate_adapters import files, loader
from warmgate.engine.node.guard.warmgate_adapters.middleware import AdapterLoading

BASE = files.Base(CHAT_MODEL, max_rank=2, width=8, layers=2)
WEIGHTS = "adapter_model.safetensors"


def write(folder, seed=0, **options):
    return write_adapter(folder, seed, **{"rank": 2, "width": 8, "layers": 2} | options)


class Server:
    """A request's answer is the path of its adapter. It waits at the gates that its body names."""

    def __init__(self, monkeypatch, copies, capacity=2):
        self.paths, self.calls, self.gates, self.running = {}, [], {}, 0
        settings = {"base": asdict(BASE), "capacity": capacity, "copies": str(copies)}
        settings["tries_first"] = False
        monkeypatch.setenv(loader.SETTINGS_VARIABLE, json.dumps(settings))
        self.app = AdapterLoading(self._serve)

    def gate(self, name):
        return self.gates.setdefault(name, asyncio.Event())

    async def _serve(self, scope, receive, send):
        body, status = json.loads((await receive())["body"] or "{}"), 200
        if scope["path"] == "/v1/models":
            answer = {"data": [{"id": name} for name in ("m", *self.paths)]}
        elif name := body.get("lora_name"):
            self.calls.append(("+" if "lora_path" in body else "-") + name)
            await self._pass(self.calls[-1] if self.calls[-1] in self.gates else None)
            if name == "refused":
                status, answer = 500, {"error": {"message": "vLLM does not yet support DoRA."}}
            elif "lora_path" in body:
                answer = self.paths.setdefault(name, body["lora_path"])
            else:
                answer = self.paths.pop(name)
        else:
            self.running += 1
            await self._pass(body.get("before"))
            answer = self.paths.get(body["model"])
            status = 200 if answer else 404
            await self._pass(body.get("after"))
            self.running -= 1
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": json.dumps(answer).encode()})

    async def _pass(self, gate):
        if gate:
            await self.gate(gate).wait()

    async def call(self, path, body=b"", headers=(), query=b""):
        unread, sent = asyncio.Queue(), asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "path": path, "headers": list(headers), "query_string": query}
        await self.app(scope, unread.get, sent.put)
        return (await sent.get())["status"], json.loads((await sent.get())["body"])

    def ask(self, name, source, folder="", **gates):
        order = json.dumps([name, str(source), str(folder)]).encode()
        body = json.dumps({"model": name, **gates}).encode()
        return asyncio.ensure_future(self.call("/", body, [(b"x-warmgate-adapter", order)]))


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name in ("SETTLE", "UNFINISHED"):
        monkeypatch.setattr(loader, f"{name}_SECONDS", 0)
    monkeypatch.setattr(loader, "LINGER_SECONDS", 0.01)
    monkeypatch.setattr(loader, "ANSWER_SECONDS", 60)
    monkeypatch.setattr(loader, "PATIENCE_SECONDS", 60)


@pytest.fixture
def server(monkeypatch, tmp_path):
    return Server(monkeypatch, tmp_path / "copies")


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source")


async def test_it_is_loaded_once_and_the_longest_idle_makes_way(server, source, tmp_path):
    await asyncio.gather(*(server.ask("a", source) for _ in range(5)))
    for name in "bac":
        assert (await server.ask(name, source))[0] == 200
    assert server.calls == ["+a", "+b", "-b", "+c"]
    await until(lambda: len(list((tmp_path / "copies").iterdir())) == 2)
    assert await server.call("/v1/models") == (200, {"data": [{"id": "m"}]})
    report = (await server.call(loader.REPORT_PATH))[1]
    assert (report["loaded"], report["loads"]) == (["a", "c"], 3)


async def test_none_is_unloaded_under_a_request(server, source):
    busy = [server.ask(name, source, after=name) for name in "ab"]
    await until(lambda: server.running == 2)
    third = server.ask("c", source)
    await until(server.app._loader._turn.locked)
    assert len(server.calls) == 2
    server.gate("b").set()
    assert (await third)[0] == 200 and server.calls[2:] == ["-b", "+c"]
    server.gate("a").set()
    await asyncio.gather(*busy)


async def test_an_adapter_that_is_never_idle_cannot_keep_another_out(monkeypatch, source, tmp_path):
    monkeypatch.setattr(loader, "PATIENCE_SECONDS", 0.02)
    server = Server(monkeypatch, tmp_path / "copies", capacity=1)
    running, number = server.ask("a", source, after="0"), 0
    await until(lambda: server.running)
    other = server.ask("b", source)
    while "+b" not in server.calls:  # each ends only once the next is running, or is kept waiting
        following = server.ask("a", source, after=str(number + 1))
        await until(lambda: server.running == 2 or server.app._loader._holders.total() > 2)
        server.gate(str(number)).set()
        assert (await running)[0] == 200
        running, number = following, number + 1
        await until(lambda: server.running)
        assert number < 2000
    server.gate(str(number)).set()
    assert [reply[0] for reply in await asyncio.gather(other, running)] == [200, 200]


@pytest.mark.parametrize("has_copies", [True, False])
async def test_new_weights_get_a_new_path(monkeypatch, source, tmp_path, has_copies):
    server = Server(monkeypatch, tmp_path / "copies" if has_copies else "")
    paths = [(await server.ask("a", source))[1], (await server.ask("a", source))[1]]
    write(Path(source), seed=1, padding="so that its size differs too")
    paths.append((await server.ask("a", source))[1])
    assert paths[0] == paths[1] != paths[2]
    assert Path(paths[2], WEIGHTS).read_bytes() == Path(source, WEIGHTS).read_bytes()


async def test_a_replacement_fails_no_request_and_keeps_the_files_of_the_old(
    server, source, tmp_path
):
    begun, late = server.ask("a", source, after="end"), server.ask("a", source, before="gap")
    await until(lambda: server.running == 2)
    old = Path(server.paths["a"], WEIGHTS)
    shutil.rmtree(source)
    server.gate("+a")
    new = server.ask("a", other := write(tmp_path / "other", seed=1))
    await until(lambda: server.calls == ["+a", "-a", "+a"])
    write(Path(source))
    server.gate("gap").set()
    await until(lambda: server.running == 1)
    server.gate("+a").set()
    assert [(await one)[0] for one in (new, late)] == [200, 200] and old.exists()
    server.gate("end").set()
    assert (await begun)[1] == str(old.parent)
    assert (await server.ask("a", other))[0] == 200
    await until(lambda: not old.exists())


async def test_the_old_weights_serve_while_the_new_are_being_written(server, source, monkeypatch):
    first = await server.ask("a", source)
    monkeypatch.setattr(loader, "UNFINISHED_SECONDS", 60)
    whole = (path := Path(source, WEIGHTS)).read_bytes()
    path.write_bytes(whole[:-9])
    assert await server.ask("a", source) == first
    path.write_bytes(whole[:-1] + b"\0")
    (Path(source) / files.CONFIG).write_text('{"r": 1}')
    status, second = await server.ask("a", source)
    assert status == 200 and second != first[1]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda f: write(f, rank=3), "rank is 3, and the engine takes at most 2. Raise `max_lora"),
        (lambda f: write(f, rank_pattern={"o_proj": 4}), "rank is 4"),
        (lambda f: write(f, width=4), "another base model, of width 4"),
        (lambda f: write(f, layers=3), "more than the 2 layers"),
        (lambda f: write(f, base="meta-llama/Llama-3.2-1B-Instruct"), "for the base model meta"),
        (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-1]), "cut short"),
        (lambda f: (f / WEIGHTS).write_text("version https://git-lfs"), "no safetensors file"),
        (lambda f: (f / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda f: (f / files.CONFIG).write_text("[]"), "not the JSON"),
        (lambda f: (f / files.CONFIG).unlink(), "cannot be read"),
        (shutil.rmtree, "has no folder"),
    ],
)
async def test_an_unfit_adapter_never_reaches_the_engine(server, source, spoil, words):
    spoil(Path(source))
    status, answer = await server.ask("a", source)
    assert (status, answer["error"]["code"], server.calls) == (422, "adapter_failed", [])
    assert words in answer["error"]["message"]
    assert words in (await server.call(loader.REPORT_PATH))[1]["problems"]["a"]
    write(Path(source), mended=True)
    assert (await server.ask("a", source))[0] == 200
    assert not (await server.call(loader.REPORT_PATH))[1]["problems"]


@pytest.mark.parametrize("base", ["unsloth/smollm2-135m-bnb-4bit", "/models/base", None])
async def test_the_same_base_may_go_by_another_name(server, tmp_path, base):
    assert (await server.ask("a", write(tmp_path / "a", base=base)))[0] == 200


async def test_what_the_engine_refuses_is_not_put_to_it_at_every_request(server, source):
    for _ in range(3):
        assert "DoRA" in (await server.ask("refused", source))[1]["error"]["message"]
    assert server.calls == ["+refused"]


async def test_nothing_outside_the_folder_is_listed_or_loaded(server, source, tmp_path):
    folder = tmp_path / "folder"
    write(folder / ".v2"), write(folder / "a")
    (folder / "inside").symlink_to(".v2"), (folder / "outside").symlink_to(source)
    report = await server.call(loader.REPORT_PATH, query=b"folder=" + bytes(folder))
    assert report[1]["subfolders"] == ["a", "inside"]
    names = "inside", "outside", "../source", ".v2", "..", ""
    statuses = [(await server.ask("x", folder / name, folder))[0] for name in names]
    assert statuses == [200, *[404] * 5]


async def test_a_download_holds_up_nothing(server, source, monkeypatch):
    has_come = threading.Event()
    monkeypatch.setattr(files, "download", lambda name: has_come.wait(60) and Path(source))
    with monkeypatch.context() as patch:
        patch.setattr(loader, "ANSWER_SECONDS", 0.01)
        status, answer = await server.ask("a", "org/a")
    assert (status, answer["error"]["code"]) == (503, "adapter_loading")
    assert (await server.ask("b", source))[0] == 200
    has_come.set()
    assert (await server.ask("a", "org/a"))[0] == 200
