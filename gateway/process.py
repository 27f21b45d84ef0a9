"""A gateway as a process: listening, background work, signals, and a clean end."""

import asyncio
import contextlib
import functools
import gc
import logging
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from aiohttp import web

from ..routing.protocol.table import ReplicaEntry
from . import clock
from .app import Gateway
from .server.connection import ClientConnection, run_handlers_inline
from .server.listener import Listener
from .tasks import KeyedTasks
from .tenants.keys import Keys

_PROBED_WITHIN_SECONDS = 30.0

Chore = Callable[[], Coroutine[Any, Any, None]]
Drain = Callable[[bool], Coroutine[Any, Any, None]]
UpstreamKey = Callable[[ReplicaEntry], str | None]
TableSource = Callable[[Gateway, aiohttp.ClientSession], Coroutine[Any, Any, None]]

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, keys: Keys, upstream_key: UpstreamKey, source: TableSource, state: Path
) -> AsyncIterator[tuple[Gateway, Drain]]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        asyncio.get_running_loop().set_task_factory(run_handlers_inline)
        gateway = Gateway(keys, session, upstream_key, state)
        # Cancelling the handler is how a client that hangs up frees its replica.
        http = web.Server(gateway.handle, handler_cancellation=True)
        chores = KeyedTasks[Chore](lambda chore: chore())
        follow_table = functools.partial(source, gateway, session)
        chores.keep(
            [
                clock.keep_time,
                follow_table,
                keys.follow_file,
                gateway.certificate.follow_files,
                gateway.peers.keep_alive,
                gateway.metrics.measure_lag,
                gateway.traffic.keep_history,
                gateway.ledger.keep_in_step,
                gateway.store.keep_swept,
                gateway.store.keep_others_swept,
                functools.partial(
                    gateway.clients.watch, lambda: gateway.pipeline.admission.waiting > 0
                ),
            ]
        )
        make = functools.partial(ClientConnection, http, gateway.clients, gateway.count_refusal)
        server = Listener(listener, gateway.clients, make, gateway.certificate)
        try:
            yield gateway, functools.partial(_drain, gateway, server)
        finally:
            server.close()
            chores.keep(())
            await gateway.peers.hand_over_usage()
            http.pre_shutdown()
            gateway.peers.close()
            await http.shutdown(0.1)
            gateway.recorder.flush()
            await gateway.ledger.close()
            if gateway.tracing:
                await gateway.tracing.close()
            gateway.close()


def run(
    listener: socket.socket, keys: Keys, upstream_key: UpstreamKey, source: TableSource, state: Path
) -> None:
    # Each stream takes two descriptors, and the usual soft limit is 1,024.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Requests leave few cycles, and a full collection stalls every stream.
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)
    uvloop.run(_until_signalled(listener, keys, upstream_key, source, state))


async def _until_signalled(
    listener: socket.socket, keys: Keys, upstream_key: UpstreamKey, source: TableSource, state: Path
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    # It is sent to have files read again, and costs no request where there is none to read.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    async with serving(listener, keys, upstream_key, source, state) as (_, drain):
        draining = asyncio.create_task(drain(await signals.get() == signal.SIGTERM))
        again = asyncio.create_task(signals.get())
        await asyncio.wait([draining, again], return_when=asyncio.FIRST_COMPLETED)


async def _drain(gateway: Gateway, server: Listener, may_be_balanced: bool) -> None:
    probes, pipeline, limits = gateway.own_routes, gateway.pipeline, gateway.limits
    probes.draining = True
    if pipeline.running:
        log.info("Finishing %d requests. Signal again to stop now.", pipeline.running)
    is_watched = time.monotonic() - probes.probed_at < _PROBED_WITHIN_SECONDS
    if may_be_balanced and (is_watched or pipeline.running):
        await asyncio.sleep(limits.unready_seconds)  # a load balancer needs time to notice
    server.close()
    deadline = time.monotonic() + limits.drain_seconds
    while time.monotonic() < deadline:
        await asyncio.sleep(0.05)  # first, for a connection accepted just now
        if not pipeline.running and not gateway.clients.readers:
            return
