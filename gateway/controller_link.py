"""The table of `warmgate gateway`: it comes from the controller, and outlasts it."""

import asyncio
import logging
import os

import aiohttp
import msgspec

from ..routing.table import CONTROL_PATH, CONTROL_PROTOCOL, GatewayReport, Table
from .app import Gateway
from .watch import describe_failure

_REPORT_SECONDS = 0.1
_REDIAL_SECONDS = 0.5

log = logging.getLogger(__name__)


async def follow_controller(
    gateway: Gateway, session: aiohttp.ClientSession, url: str, host: str, port: int
) -> None:
    told = None
    while True:
        try:
            async with session.ws_connect(
                url + CONTROL_PATH,
                protocols=[CONTROL_PROTOCOL],
                headers=gateway.keys.cluster_headers(),
                heartbeat=5,
            ) as socket:
                told = None
                reporting = asyncio.create_task(_report(gateway, socket, host, port))
                try:
                    async for frame in socket:
                        if frame.type is aiohttp.WSMsgType.BINARY:
                            gateway.apply(msgspec.json.decode(frame.data, type=Table))
                finally:
                    reporting.cancel()
            problem = "has gone"
        except aiohttp.WSServerHandshakeError as error:
            problem = f"does not speak {CONTROL_PROTOCOL} (it answers {error.status})"
            if error.status == 401:
                problem = "does not accept our WARMGATE_CLUSTER_TOKEN"
        except msgspec.DecodeError as error:
            problem = f"sent a table that this version cannot read ({error})"
        except (aiohttp.ClientError, OSError) as error:
            problem = describe_failure(error)[0]
        if problem != told:
            log.warning("The controller at %s %s. Trying again.", url, told := problem)
        await asyncio.sleep(_REDIAL_SECONDS)


async def _report(
    gateway: Gateway, socket: aiohttp.ClientWebSocketResponse, host: str, port: int
) -> None:
    sent = None
    while not socket.closed:
        backends = gateway.fleet.backends.values()
        serving = tuple(backend.entry.id for backend in backends if not backend.problem)
        report = GatewayReport(host, port, os.getpid(), gateway.ready, serving)
        if report != sent:
            try:
                await socket.send_bytes(msgspec.json.encode(sent := report))
            except ConnectionError:
                return
        await asyncio.sleep(_REPORT_SECONDS)
