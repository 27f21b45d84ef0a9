"""The gateways that follow this controller, and the table that they are sent."""

import asyncio
import contextlib
import ipaddress

import aiohttp
import msgspec
from aiohttp import web

from ..routing.table import CONTROL_PROTOCOL, GatewayReport, Table
from .machine import http_url


class GatewayLink:
    def __init__(self, remote: str) -> None:
        self.remote = remote
        self.report: GatewayReport | None = None
        self.stale = asyncio.Event()

    def url(self, own_address: str) -> str | None:
        """Where its clients reach it."""
        if self.report is None:
            return None
        host = self.report.host
        with contextlib.suppress(ValueError):
            address, remote = ipaddress.ip_address(host), ipaddress.ip_address(self.remote)
            if address.is_unspecified:
                host = own_address if remote.is_loopback else self.remote
        return http_url(host, self.report.port)

    def peer_url(self, own_address: str) -> str | None:
        """Another machine's loopback would be the wrong gateway. Its address is the right one, if
        unreachable, which tells the others that they are cut off from it."""
        is_here = self.remote in (own_address, "127.0.0.1")
        if self.report and self.report.host.startswith("127.") and not is_here:
            return http_url(self.remote, self.report.port)
        return self.url(own_address)


class Gateways:
    def __init__(self) -> None:
        self.links: list[GatewayLink] = []
        self.changed = asyncio.Event()
        self._table = b""

    def publish(self, table: Table) -> None:
        if (encoded := msgspec.json.encode(table)) != self._table:
            self._table = encoded
            for link in self.links:
                link.stale.set()

    async def serve(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(protocols=[CONTROL_PROTOCOL], heartbeat=5, timeout=0.5)
        if socket.can_prepare(request).protocol != CONTROL_PROTOCOL:
            raise web.HTTPBadRequest(text=f"This controller speaks {CONTROL_PROTOCOL}.")
        await socket.prepare(request)
        link = GatewayLink(request.remote or "")
        self.links.append(link)
        sending = asyncio.create_task(self._send_tables(link, socket))
        try:
            async for frame in socket:
                if frame.type is aiohttp.WSMsgType.BINARY:
                    link.report = msgspec.json.decode(frame.data, type=GatewayReport)
                    self.changed.set()
        finally:
            sending.cancel()
            self.links.remove(link)
            self.changed.set()
        return socket

    async def _send_tables(self, link: GatewayLink, socket: web.WebSocketResponse) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                link.stale.clear()
                if self._table:  # an empty one, from a controller just started, would stop serving
                    await socket.send_bytes(self._table)
                await link.stale.wait()
