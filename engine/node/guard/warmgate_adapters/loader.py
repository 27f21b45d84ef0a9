"""Keeps the adapters that requests need in one engine.

A request joins the version of its adapter that the files now hold, and waits until that is loaded.
Where there is no room, the adapter that has been idle longest is unloaded. Every version has a path
of its own, because vLLM keys its prefix cache by an adapter's name and path.
"""

import asyncio
import contextlib
import hashlib
import json
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from . import files
from .files import Base, Files, Unfit

HEADER = "x-warmgate-adapter"  # an `Order`, as JSON
DIGEST_HEADER = "x-warmgate-adapter-digest"  # on an answer: the same wherever the files are
REPORT_PATH = "/warmgate/adapters"
SETTINGS_VARIABLE = "WARMGATE_ADAPTERS"

SETTLE_SECONDS = 0.3  # files that have changed since then are still being written
UNFINISHED_SECONDS = 3.0  # and so are broken ones that have changed since then
# Gateways take an engine for stalled if a request makes no progress there for much longer.
ANSWER_SECONDS = 4.0
RETRY_SECONDS = 10.0  # for an adapter that has failed
PATIENCE_SECONDS = 2.0  # for a slot, before a busy adapter has to make way
LINGER_SECONDS = 10.0  # an engine may go on with a request for a moment after it has been given up


class Order(NamedTuple):
    name: str
    source: str  # an absolute path, or a name on the model hub
    folder: str = ""  # that it must lie in


class AdapterError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        error = {"type": "adapter_error", "code": code, "message": message, "param": "model"}
        # Gateways know it by its start. OpenAI's and Anthropic's SDKs can both read it.
        self.body = json.dumps({"type": "error", "error": error}, separators=(",", ":")).encode()


class Engine(Protocol):
    async def load(self, name: str, path: str) -> None:
        """Raises Unfit."""

    async def unload(self, name: str) -> None:
        """Requests that the engine has taken go on with the weights that they began with."""


@dataclass(eq=False)
class Version:
    order: Order
    stamp: str
    path: str  # that the engine is given
    loading: "asyncio.Task[None]" = field(init=False)
    is_copied: bool = False
    digest: str = ""  # of the files' content
    requests: set["_Request"] = field(default_factory=set)
    used_at: float = field(default_factory=time.monotonic)
    problem: AdapterError | None = None
    retry_at: float = float("inf")


class _Request:
    def __init__(self) -> None:
        self._versions: list[Version] = []

    def join(self, version: Version) -> None:
        version.requests.add(self)
        self._versions.append(version)

    def end(self) -> None:
        for version in self._versions:
            version.requests.discard(self)
            version.used_at = time.monotonic()


class Loader:
    def __init__(self, engine: Engine, base: Base, capacity: int, copies: str) -> None:
        """`copies`: a folder of our own. Empty for an engine that spans nodes."""
        self.loaded: dict[str, Version] = {}
        self.loads = 0
        self._engine, self._base, self._capacity, self._copies = engine, base, capacity, copies
        self._wanted: dict[str, Version] = {}  # what new requests join
        self._names: set[str] = set()
        self._problems: dict[str, str] = {}
        self._failed_at: dict[str, float] = {}
        self._downloads: dict[str, asyncio.Task[Path]] = {}
        self._holders: Counter[str] = Counter()  # versions, by their copy
        self._stamps: dict[str, list[str]] = {}  # by folder, where there are no copies
        self._turn = asyncio.Lock()
        self._has_ended = asyncio.Event()  # some request

    @classmethod
    def from_json(cls, engine: Engine, text: str) -> "Loader":
        settings = json.loads(text)
        return cls(engine, Base(**settings["base"]), settings["capacity"], settings["copies"])

    def has_loaded(self, name: str) -> bool:
        """Ever, or is about to."""
        return name in self._names

    async def report(self, folder: str) -> dict[str, Any]:
        long_ago = time.monotonic() - RETRY_SECONDS
        return {
            "subfolders": await asyncio.to_thread(files.subfolders, folder) if folder else [],
            "loaded": sorted(self.loaded, key=lambda name: self.loaded[name].used_at),
            "problems": self._problems,
            "untried": [name for name, at in self._failed_at.items() if at < long_ago],
            "loads": self.loads,
        }

    @contextlib.asynccontextmanager
    async def using(self, order: Order) -> AsyncIterator[Version]:
        """The engine has an adapter of that name inside the block, but while it is replaced."""
        request, deadline = _Request(), time.monotonic() + ANSWER_SECONDS
        version = await self._choose(order, deadline)
        request.join(version)
        try:
            if not version.loading.done():
                await asyncio.wait([version.loading], timeout=deadline - time.monotonic())
                if not (version.is_copied or version.problem):
                    raise _not_yet(order, "copied")
                await asyncio.shield(version.loading)
            if version.problem:
                raise version.problem.with_traceback(None)
            yield version
        finally:
            request.end()
            self._has_ended.set()

    async def _choose(self, order: Order, deadline: float) -> Version:
        folder, has_waited = await self._folder(order), False
        while True:
            found = await asyncio.to_thread(files.look_at, folder)
            is_new = not self._current(order, found)
            is_unfinished = is_new and await self._is_unfinished(found)
            if version := self._current(order, found):
                return version
            if not is_unfinished:
                return self._begin(order, found)
            old = self._wanted.get(order.name)
            if has_waited and old and old.order == order and old is self.loaded.get(order.name):
                return old
            if time.monotonic() > deadline:
                raise _not_yet(order, "written")
            await asyncio.sleep(SETTLE_SECONDS)
            has_waited = True

    def _current(self, order: Order, found: Files) -> Version | None:
        version = self._wanted.get(order.name)
        is_current = version and version.stamp == found.stamp
        return version if version and is_current and time.monotonic() < version.retry_at else None

    async def _is_unfinished(self, found: Files) -> bool:
        if SETTLE_SECONDS <= found.age < UNFINISHED_SECONDS:
            try:
                await asyncio.to_thread(files.check, found.folder, self._base)
            except Unfit:
                return True
        return found.age < SETTLE_SECONDS

    async def _folder(self, order: Order) -> Path:
        source = order.source
        if source.startswith("/") or not self._base.needs_files:
            return Path(source)
        if source not in self._downloads:
            self._downloads[source] = asyncio.create_task(self._download(source))
        await asyncio.wait([download := self._downloads[source]], timeout=ANSWER_SECONDS)
        if not download.done():
            raise _not_yet(order, "downloaded")
        if why := download.exception():
            raise self._failure(order, why)
        return download.result()

    async def _download(self, source: str) -> Path:
        try:
            return await asyncio.to_thread(files.download, source)
        except Unfit:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._downloads.pop, source)
            raise

    def _begin(self, order: Order, found: Files) -> Version:
        if self._copies:
            name = hashlib.sha256(json.dumps([order.name, found.stamp]).encode()).hexdigest()
            path = f"{self._copies}/{name[:32]}"
        elif order.source.startswith("/"):  # another spelling of the same folder
            stamps = self._stamps.setdefault(order.source, [])
            stamps += [found.stamp] * (found.stamp not in stamps)
            path = order.source + "/." * stamps.index(found.stamp)
        else:  # each node downloads its own
            path = order.source
        self._wanted[order.name] = version = Version(order, found.stamp, path)
        self._holders[path] += 1
        version.loading = asyncio.create_task(self._load(version, found))
        return version

    async def _load(self, version: Version, found: Files) -> None:
        name = version.order.name
        try:
            await asyncio.to_thread(self._prepare, version, found)
            version.is_copied = True
            async with self._turn:
                if old := self.loaded.get(name):
                    for request in old.requests:  # it may reach the engine after the change
                        request.join(version)
                    await self._unload(old)
                elif len(self.loaded) >= self._capacity:
                    await self._unload(await self._make_way())
                self._names.add(name)
                await self._engine.load(name, version.path)
                self.loaded[name], self.loads = version, self.loads + 1
                self._problems.pop(name, None)
        except Exception as error:
            version.problem = (
                error if isinstance(error, AdapterError) else self._failure(version.order, error)
            )
            version.retry_at = time.monotonic() + RETRY_SECONDS
            self._delete_later(version)

    def _prepare(self, version: Version, found: Files) -> None:
        order = version.order
        if order.folder and not files.is_subfolder(found.folder, order.folder):
            raise AdapterError(404, "model_not_found", f"The model `{order.name}` does not exist.")
        if found.folder.is_absolute():
            files.check(found.folder, self._base)
            if self._copies:
                files.copy(found.folder, Path(version.path))
            version.digest = files.digest(found.folder)
            if files.look_at(found.folder).stamp != found.stamp:
                raise _not_yet(order, "written")

    async def _make_way(self) -> Version:
        """Returns an adapter that is idle. Where none becomes so, one gets no more requests."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            best = min(self.loaded.values(), key=lambda one: (len(one.requests), one.used_at))
            if not best.requests:
                return best
            is_emptying = any(self._wanted.get(n) is not one for n, one in self.loaded.items())
            if time.monotonic() >= deadline and not is_emptying:
                del self._wanted[best.order.name]
            self._has_ended.clear()
            with contextlib.suppress(asyncio.TimeoutError):  # vLLM may run on Python 3.10
                await asyncio.wait_for(self._has_ended.wait(), PATIENCE_SECONDS / 4)

    async def _unload(self, version: Version) -> None:
        name = version.order.name
        del self.loaded[name]
        if self._wanted.get(name) is version:
            del self._wanted[name]
        self._delete_later(version)
        await self._engine.unload(name)

    def _delete_later(self, version: Version) -> None:
        def delete() -> None:
            if version.requests or time.monotonic() - version.used_at < LINGER_SECONDS:
                return self._delete_later(version)
            self._holders -= Counter([version.path])
            if self._copies and version.path not in self._holders:
                shutil.rmtree(version.path, ignore_errors=True)

        asyncio.get_running_loop().call_later(LINGER_SECONDS, delete)

    def _failure(self, order: Order, why: BaseException) -> AdapterError:
        self._failed_at[order.name] = time.monotonic()
        self._problems[order.name] = message = f"The adapter {order.name} cannot be loaded: {why}"
        return AdapterError(422, "adapter_failed", message)


def _not_yet(order: Order, what: str) -> AdapterError:
    message = f"The files of the adapter {order.name} are still being {what}. Try again."
    return AdapterError(503, "adapter_loading", message)
