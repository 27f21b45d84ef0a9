"""The table of `warmgate gateway`: it comes from the controller, and outlasts it."""

import asyncio
import contextlib
import logging
import os
import time

import aiohttp
import msgspec

from ..routing.protocol import table
from ..routing.protocol.table import GatewayReport, ModelReport, ReplicaReport, Table
from . import clock
from .app import Gateway
from .upstream.pool import describe_link_failure

_REPORT_SECONDS = 0.5
_REDIAL_SECONDS = 0.5
_AWAY = "Until the controller is back, a key that is taken out of the file goes on working."

log = logging.getLogger(__name__)


async def follow_controller(
    gateway: Gateway, session: aiohttp.ClientSession, url: str, host: str, port: int
) -> None:
    gateway.overview.controller, told = url, None
    while True:
        try:
            async with session.ws_connect(
                url + table.CONTROL_PATH,
                protocols=[table.CONTROL_PROTOCOL],
                headers=gateway.keys.cluster_headers(),
                heartbeat=5,
            ) as socket:
                told = None
                reporting = asyncio.create_task(_report(gateway, socket, host, port))
                try:
                    async for frame in socket:
                        if frame.type is aiohttp.WSMsgType.BINARY:
                            gateway.apply(msgspec.json.decode(frame.data, type=Table))
                            gateway.keys.staleness.note("controller", "")
                finally:
                    reporting.cancel()
            problem = "has gone"
        except msgspec.DecodeError as error:
            problem = f"sent a table that this version cannot read ({error})"
        except (aiohttp.ClientError, OSError) as error:
            problem = describe_link_failure(error, table.CONTROL_PROTOCOL)
        if problem != told:
            log.warning("The controller at %s %s. Trying again.", url, told := problem)
        if gateway.keys.tenants:
            gateway.keys.staleness.note("controller", _AWAY)
        await asyncio.sleep(_REDIAL_SECONDS)


async def _report(
    gateway: Gateway, socket: aiohttp.ClientWebSocketResponse, host: str, port: int
) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            gateway.catalog.changed.clear()
            await socket.send_bytes(msgspec.json.encode(_describe(gateway, host, port)))
            await asyncio.sleep(_REPORT_SECONDS / 10)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS):
                    await gateway.catalog.changed.wait()


def _describe(gateway: Gateway, host: str, port: int) -> GatewayReport:
    queues, own = gateway.queues, gateway.queues.in_flight()
    replicas = {
        url: ReplicaReport(
            endpoint.standing,
            own[endpoint.replica],
            endpoint.replica.figures(time.monotonic()),
            endpoint.reputation.ejected,
            endpoint.reputation.outlier_seconds(clock.awake()),
        )
        for url, endpoint in gateway.catalog.endpoints.items()
    }
    models = {
        name: ModelReport(queues.depth(name), arrivals, queues.waits(name))
        for name, arrivals in queues.arrivals.items()
    }
    peers = len(gateway.peers.links)
    ready, warnings = gateway.own_routes.ready, gateway.overview.warnings
    return GatewayReport(
        host,
        port,
        os.getpid(),
        ready,
        peers,
        replicas,
        models,
        warnings,
        adapter_problems=gateway.adapters.problems(),
    )
