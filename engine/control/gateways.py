"""The gateways that follow this controller: the table that they are sent, and what they report."""

import asyncio
import contextlib
import ipaddress
import math
import statistics
from collections import Counter
from collections.abc import Sequence

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from ...routing.protocol.status import total
from ...routing.protocol.store_address import NEEDS_STORE
from ...routing.protocol.table import (
    CONTROL_PROTOCOL,
    Figures,
    GatewayReport,
    ReplicaReport,
    Table,
    Waits,
)
from ..decisions.fleet.outliers import Outlier
from ..decisions.fleet.scaling import Load
from ..node.machine import http_url
from .clock import Clock

_FRESH_SECONDS = 3.0
_IN_USE_SECONDS = 60.0
_OTHER_RELEASE = (
    "is of another release. It serves on with the replicas and the keys that it last knew, even "
    "revoked ones, until it is upgraded."
)

Urls = tuple[str, ...]  # of one replica: one for each data-parallel rank


class GatewayLink(Struct):
    remote: str
    report: GatewayReport
    heard_at: float
    used_at: dict[str, float]  # by model: when a client last asked this gateway for it

    def url(self, own_address: str) -> str:
        """Where its clients reach it."""
        host = self.report.host
        with contextlib.suppress(ValueError):
            address, remote = ipaddress.ip_address(host), ipaddress.ip_address(self.remote)
            if address.is_unspecified:
                host = own_address if remote.is_loopback else self.remote
        return http_url(host, self.report.port)

    def peer_url(self, own_address: str) -> str:
        """Another machine's loopback would be the wrong gateway. Its address is the right one, if
        unreachable, which tells the others that they are cut off from it."""
        is_here = self.remote in (own_address, "127.0.0.1")
        if self.report.host.startswith("127.") and not is_here:
            return http_url(self.remote, self.report.port)
        return self.url(own_address)


class Gateways:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.links: dict[object, GatewayLink] = {}  # by connection, from its first report on
        self.changed = asyncio.Event()
        self.table, self._published = b"", asyncio.Event()
        self._refused_at: dict[str, float] = {}  # By address, for speaking another protocol.
        self._storeless_at: dict[str, float] = {}
        self._arrivals = Counter[str]()  # by model, since `load` was last asked

    @property
    def _fresh(self) -> list[GatewayLink]:
        oldest = self._clock.now() - _FRESH_SECONDS
        return [link for link in self.links.values() if link.heard_at > oldest]

    @property
    def of_other_releases(self) -> list[str]:
        """The addresses of gateways that get no table, and so know only the replicas they had."""
        return self._lately(self._refused_at)

    def _lately(self, refused_at: dict[str, float]) -> list[str]:
        oldest = self._clock.now() - _IN_USE_SECONDS / 4
        return [remote for remote, at in refused_at.items() if at > oldest]

    def _about(self, *urls: str) -> list[ReplicaReport]:
        reports = (link.report.replicas for link in self._fresh)
        return [report[url] for report in reports for url in urls if url in report]

    def can_reach(self, urls: Urls) -> bool:
        return all(map(self._can_reach, urls))

    def _can_reach(self, url: str) -> bool:
        """Every gateway has tried it, and some have succeeded."""
        states = [one.state for one in self._about(url) if one.state != "new"]
        return len(states) == len(self._fresh) and (not states or "serving" in states)

    def suspect(self, urls: Urls) -> bool:
        return any(one.state == "suspect" for one in self._about(*urls))

    def have_lost(self, urls: Urls) -> bool:
        return any({one.state for one in self._about(url)} == {"suspect"} for url in urls)

    def why_ejected(self, urls: Urls) -> str:
        return next((one.ejected for one in self._about(*urls) if one.ejected), "")

    def outlier(self, model: str, urls: Urls) -> Outlier | None:
        found = filter(None, (self._outlier(model, url) for url in urls))
        return max(found, key=lambda outlier: outlier.seconds, default=None)

    def _outlier(self, model: str, url: str) -> Outlier | None:
        """As half of the gateways that use it see it. One alone may just have a bad way there."""
        recent = self._clock.now() - _IN_USE_SECONDS
        users = (link.report for link in self._fresh if link.used_at.get(model, -math.inf) > recent)
        about = [report.replicas[url] for report in users if url in report.replicas]
        seconds = statistics.median_high([one.outlier_seconds for one in about] or [0])
        return Outlier(seconds, any(one.ejected for one in about)) if seconds else None

    def warnings(self) -> list[str]:
        fresh = self._fresh
        said = []
        # A store that is away is so for all of them.
        for text in dict.fromkeys(text for g in fresh for text in g.report.warnings):
            hosts = [g.remote for g in fresh if text in g.report.warnings]
            said.append(f"The gateway{'s' * (len(hosts) > 1)} on {', '.join(hosts)}: {text}")
        of_adapters = {name: why for g in fresh for name, why in g.report.adapter_problems.items()}
        old = (f"The gateway on {remote} {_OTHER_RELEASE}" for remote in self.of_other_releases)
        if storeless := ", ".join(self._lately(self._storeless_at)):
            said.append(f"No gateway can serve on {storeless}. {NEEDS_STORE}.")
        return [*old, *said, *of_adapters.values()]

    def have_left(self, urls: Urls) -> bool:
        return all(one.state == "draining" and not one.own for one in self._about(*urls))

    def figures(self, urls: Urls) -> Figures:
        each = list(map(self._figures, urls))
        return each[0] if len(each) == 1 else total(each)

    def _figures(self, url: str) -> Figures:
        about = self._about(url)
        fullest = max((one.figures for one in about), key=lambda f: f.requests, default=Figures())
        # Gateways that are not linked know only their own requests for sure.
        return replace(fullest, requests=max(fullest.requests, sum(one.own for one in about)))

    def has_requests(self, address: str) -> bool:
        """Whether a gateway at that address holds or relays any."""
        reports = [link.report for link in self._fresh if link.remote == address]
        relayed = (one.own for report in reports for one in report.replicas.values())
        return any(relayed) or any(one.queued for r in reports for one in r.models.values())

    def queued(self, model: str) -> int:
        reports = (link.report.models.get(model) for link in self._fresh)
        return sum(report.queued for report in reports if report)

    def waits(self, model: str) -> Waits:
        reports = (link.report.models.get(model) for link in self._fresh)
        each = [report.waits for report in reports if report]
        causes = sum((Counter(one.causes) for one in each), Counter[str]())
        return Waits(dict(causes), max((one.longest_seconds for one in each), default=0.0))

    def load(self, model: str, replicas: Sequence[Urls]) -> Load:
        requests = self.queued(model) + sum(self.figures(urls).requests for urls in replicas)
        reports = [link.report for link in self._fresh]
        # A gateway that has lost us may still serve, and its peers then know of it.
        is_complete = 0 < len(reports) == len(self.links) > max(r.peers for r in reports)
        return Load(max(requests, min(1, self._arrivals.pop(model, 0))), is_complete)

    def publish(self, table: Table) -> None:
        self.table = msgspec.json.encode(table)
        self._published.set()
        self._published.clear()

    def refuse(self, remote: str) -> None:
        self._refused_at[remote] = self._clock.now()

    def refuse_for_lack_of_store(self, remote: str) -> None:
        self._storeless_at[remote] = self._clock.now()

    async def serve(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(protocols=[CONTROL_PROTOCOL], heartbeat=5, timeout=0.5)
        if socket.can_prepare(request).protocol != CONTROL_PROTOCOL:
            self.refuse(request.remote or "")
            raise web.HTTPBadRequest(text=f"This controller speaks {CONTROL_PROTOCOL}.")
        await socket.prepare(request)
        sending = asyncio.create_task(self._send_tables(socket))
        try:
            async for frame in socket:
                if frame.type is aiohttp.WSMsgType.BINARY:
                    report = msgspec.json.decode(frame.data, type=GatewayReport)
                    self.hear(socket, request.remote or "", report)
        finally:
            sending.cancel()
            self.links.pop(socket, None)
            self.changed.set()
        return socket

    def hear(self, connection: object, remote: str, report: GatewayReport) -> None:
        link, now = self.links.get(connection), self._clock.now()
        before, used_at = (link.report, link.used_at) if link else (report, {})
        for name, model in report.models.items():
            earlier = before.models[name].arrivals if name in before.models else 0
            if model.arrivals > earlier:
                self._arrivals[name] += model.arrivals - earlier
                used_at[name] = now
        self.links[connection] = GatewayLink(remote, report, now, used_at)
        if link is None or _suspects(report) != _suspects(before):
            self.changed.set()

    async def _send_tables(self, socket: web.WebSocketResponse) -> None:
        sent = b""  # so a controller just started sends none: an empty one would stop serving
        with contextlib.suppress(ConnectionError):
            while True:
                while self.table != sent:
                    await socket.send_bytes(sent := self.table)
                await self._published.wait()


def _suspects(report: GatewayReport) -> set[str]:
    return {url for url, replica in report.replicas.items() if replica.state == "suspect"}
