"""Keeps a link to every other gateway, and carries the router's messages over them."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterable

import aiohttp
import msgspec
from aiohttp import web

from ...routing.balance.router import Router
from ...routing.protocol import peer_messages as messages
from ...routing.protocol.peer_messages import (
    PEER_PROTOCOL,
    PeerMessage,
    decode_batch,
)
from ..errors import Refusal
from ..store.ledger import Ledger
from ..store.spool import Unwritten
from ..tasks import KeyedTasks
from ..tenants.keys import Keys
from ..tenants.quotas import Quotas
from ..upstream.pool import describe_link_failure
from .catalog import Catalog
from .outbox import Outbox
from .peer_link import HEARTBEAT_SECONDS, SILENCE_SECONDS, PeerLink, Socket
from .questions import Questions
from .queues import Queues
from .unknown_upstreams import UnknownUpstreams

PEER_PATH = "/warmgate/peer"
_REDIAL_SECONDS = 0.5
_MAX_BATCH_BYTES = 64 * 2**20

log = logging.getLogger(__name__)


class _Hello(msgspec.Struct):
    id: str
    uptime: float


class Peers:
    def __init__(
        self,
        router: Router,
        outbox: Outbox,
        catalog: Catalog,
        queues: Queues,
        quotas: Quotas,
        ledger: Ledger,
        questions: Questions,
        keys: Keys,
        session: aiohttp.ClientSession,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.links = outbox.links
        self._router, self._outbox, self._scheduler = router, outbox, queues.scheduler
        self._catalog = catalog
        self._queues = queues
        self._quotas, self._ledger, self._questions = quotas, ledger, questions
        self._keys = keys
        self._session = session
        self._dialers = KeyedTasks[str](self._keep_linked)
        self._ids: dict[str, str | None] = {}  # URL -> who answered there last
        self._started = time.monotonic()
        self._needs_snapshot = True
        self._unknown = UnknownUpstreams()

    def set_urls(self, urls: Iterable[str]) -> None:
        self._ids = {url: self._ids.get(url) for url in urls}
        self._dialers.keep(self._ids)
        self._links_changed()

    @property
    def missing(self) -> int:
        return sum(id != self.id and id not in self.links for id in self._ids.values())

    async def hand_over_usage(self) -> None:
        """A pod's disk goes with it, so the peers also keep what the store has not taken."""
        if self.links and (days := await self._ledger.flush()):
            self._outbox.send([messages.LeftUsage(msgspec.json.encode(day)) for day in days])
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def close(self) -> None:
        self._outbox.flush()
        self._dialers.keep(())
        for link in self.links.values():
            link.closed.set()

    async def keep_alive(self) -> None:
        """Silence is counted in our own ticks, so that a stall here drops nobody."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for link in self.links.values():
                link.silent_checks += 1
                if link.silent_checks * HEARTBEAT_SECONDS > SILENCE_SECONDS:
                    link.closed.set()
                link.send()

    async def accept(self, request: web.BaseRequest) -> web.StreamResponse:
        self._keys.check_cluster(request)
        socket = web.WebSocketResponse(
            protocols=[PEER_PROTOCOL], compress=False, max_msg_size=_MAX_BATCH_BYTES, timeout=0.5
        )
        if socket.can_prepare(request).protocol != PEER_PROTOCOL:
            message = f"This gateway speaks {PEER_PROTOCOL} over a WebSocket."
            raise Refusal(400, "unsupported_peer_protocol", message)
        await socket.prepare(request)
        with contextlib.suppress(TimeoutError, ConnectionError, TypeError, msgspec.DecodeError):
            hello = await self._greet(socket)
            await self._run(hello, socket, dialled_by=hello.id)
        if request.transport:
            request.transport.abort()  # a polite close would wait for a peer that is not reading
        return socket

    async def _keep_linked(self, url: str) -> None:
        problem = None
        while self._ids[url] != self.id:
            if link := self.links.get(self._ids[url] or ""):
                await link.closed.wait()
            else:
                earlier, problem = problem, await self._dial(url)
                if problem and problem != earlier:
                    log.warning("The peer %s %s", url, problem)
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _dial(self, url: str) -> str | None:
        """Returns what kept it from linking."""
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                socket = await self._session.ws_connect(
                    url + PEER_PATH,
                    protocols=[PEER_PROTOCOL],
                    headers=self._keys.cluster_headers(),
                    max_msg_size=_MAX_BATCH_BYTES,
                )
        except (aiohttp.ClientError, OSError) as error:
            return describe_link_failure(error, PEER_PROTOCOL)
        try:
            hello = await self._greet(socket)
            self._ids[url] = hello.id
            self._links_changed()
            await self._run(hello, socket, dialled_by=self.id)
        except (TimeoutError, ConnectionError, TypeError, msgspec.DecodeError):
            return "does not say who it is"
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await socket.close()
        return None

    async def _greet(self, socket: Socket) -> _Hello:
        async with asyncio.timeout(SILENCE_SECONDS):
            uptime = time.monotonic() - self._started
            hello = _Hello(self.id, uptime)
            await socket.send_bytes(msgspec.msgpack.encode(hello))
            return msgspec.msgpack.decode(await socket.receive_bytes(), type=_Hello)

    async def _run(self, hello: _Hello, socket: Socket, dialled_by: str) -> None:
        other = self.links.get(hello.id)
        # Where both have dialled, both keep the link of the one with the lower id.
        if hello.id == self.id or (other and other.dialled_by < dialled_by):
            return
        if other:
            self._unlink(other)
        link = PeerLink(hello.id, socket, dialled_by)
        greeting = [*self._scheduler.greeting(time.monotonic()), *self._quotas.greeting()]
        self._outbox.link(link)
        self._links_changed()
        if self._needs_snapshot and hello.uptime > min(1.0, time.monotonic() - self._started):
            self._needs_snapshot = False
            greeting.append(messages.WantSnapshot())
        tasks = [asyncio.create_task(link.write(greeting)), asyncio.create_task(self._read(link))]
        try:
            await link.closed.wait()
        finally:
            for task in tasks:
                task.cancel()
            self._unlink(link)

    async def _read(self, link: PeerLink) -> None:
        try:
            async for frame in link.socket:
                if frame.type is not aiohttp.WSMsgType.BINARY or link.closed.is_set():
                    break
                link.silent_checks = 0
                now = time.monotonic()
                for message in decode_batch(frame.data):
                    self._hear(link, message, now)
                self._queues.wake()
        except msgspec.DecodeError as error:
            log.warning("A peer sent what this version cannot read: %s", error)
        finally:
            link.closed.set()

    def _hear(self, link: PeerLink, message: PeerMessage, now: float) -> None:
        if type(message) is messages.WantSnapshot:
            link.send_when_idle(self._router.snapshot())
        elif type(message) is messages.QueueState:
            self._scheduler.hear(link.peer, message, now)
            self._outbox.hurry()  # Its requests may wait for a place that is free by now.
        elif type(message) is messages.Spent:
            self._quotas.hear(link.peer, message, now)
        elif type(message) is messages.LeftUsage:
            self._ledger.adopt(msgspec.json.decode(message.day, type=Unwritten))
        elif type(message) is messages.Question or type(message) is messages.Answer:
            self._questions.hear(link, message)
        elif type(message) is messages.Stalled:
            self._catalog.hear(message)
        elif type(message) is messages.Began and message.replica not in self._router.replicas:
            self._unknown.note(message.replica, now)
        else:
            self._scheduler.hear(link.peer, message, now)

    def _unlink(self, link: PeerLink) -> None:
        link.closed.set()
        if self.links.get(link.peer) is link:
            self._outbox.unlink(link)
            self._quotas.forget(link.peer)
            self._scheduler.drop_peer(link.peer, time.monotonic())
            self._needs_snapshot = True
            self._links_changed()
            self._queues.wake()

    def _links_changed(self) -> None:
        self._router.is_cut_off = self.missing > 0
