"""warmgate serve, once there is a Ray: runs the controller until something ends it."""

import argparse
import asyncio
import contextlib
import os
import secrets
import signal
import socket
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.config.file_watch import FileWatch
from ..engine.control.clock import Clock
from ..engine.control.control_server import ControlServer
from ..engine.control.controller import Controller
from ..engine.control.leadership import TAKEN_DOWN, Leadership
from ..engine.control.nodes import Nodes
from ..engine.control.ray_api import Ray
from ..engine.control.real_ray import RealRay
from ..engine.control.replica import Options
from ..engine.control.run import Run
from ..engine.control.states import CannotWork
from ..engine.control.take_down import take_down
from ..engine.node.paths import token_file
from ..engine.node.private_ray import PrivateRay
from ..gateway.tenants.keys import KEYS_FILE_VARIABLE, KEYS_VARIABLE
from ..routing.protocol.hosts import is_loopback
from ..routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE, split_secrets
from .failure import Failure
from .listening import listen
from .progress import Progress
from .supervisor import Supervisor
from .tables import say

_SIGTERM_SECONDS = 20  # Kubernetes kills after 30 unless told otherwise


class Start(NamedTuple):
    file: FileWatch
    args: argparse.Namespace
    control_port: int
    control: socket.socket | None  # if it is held already
    private: PrivateRay | None
    supervisor: Supervisor | None

    def expect_to_last(self, does: bool) -> None:
        if self.supervisor:
            self.supervisor(self.file.config if does else None)


async def serve(start: Start) -> None:
    signalled, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signalled.set)
    if start.args.config:
        loop.add_signal_handler(signal.SIGHUP, start.file.ask)
    elif signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
        loop.add_signal_handler(signal.SIGHUP, signalled.set)
    try:
        await _first_of(signalled.wait(), _control(start, signalled))
    except CannotWork:
        start.expect_to_last(False)
        raise
    start.expect_to_last(False)
    if signalled.is_set() and start.private:
        say("Stopping.")
    elif signalled.is_set():
        say("The controller has stopped. Replicas and gateways serve on until `warmgate down`.")


async def _first_of(*work: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


async def _control(start: Start, signalled: asyncio.Event) -> None:
    args, private, port = start.args, start.private, start.control_port
    say("Starting a private Ray." if private else f"Joining Ray at {args.ray_address}.")
    ray = RealRay(Clock())
    await ray.connect(await asyncio.to_thread(private.address) if private else args.ray_address)
    listeners = [start.control or listen("127.0.0.1", port, "--control-port")]
    if ray.address != "127.0.0.1":
        listeners.append(listen(ray.address, port, "--control-port"))
    leadership = Leadership(ray, is_needed=not private)
    await leadership.take()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(leadership.give_up)
        tokens = stack.enter_context(_kept_for_status(await _tokens(ray, bool(private)), port))
        start_gateways = not args.no_gateways
        keys, host = _client_keys(), start.file.config.gateway.host
        only = not (keys or args.no_auth or is_loopback(host))
        tracing = {name: os.environ[name] for name in os.environ if name.startswith("OTEL_")}
        options = Options(
            port, tokens, bool(private), start_gateways, args.no_auth, keys, only, tracing
        )
        controller = Controller(start.file, options, ray, leadership)
        start.expect_to_last(True)
        server = ControlServer(controller, tokens)
        await server.start(listeners)
        stack.push_async_callback(server.stop)
        if private:
            _finish_requests_on_sigterm(controller, server.down_asked, signalled)
        await _first_of(
            controller.run(lambda: start.expect_to_last(True)),
            Progress(controller).follow(),
            _wind_down_when_asked(server, controller),
            _outlast(private, ray.clock) if private else _keep(leadership),
        )
        if server.down_asked.is_set():
            start.expect_to_last(False)
            await take_down(ray, from_outside=False)


def _finish_requests_on_sigterm(
    controller: Controller, down_asked: asyncio.Event, signalled: asyncio.Event
) -> None:
    loop = asyncio.get_running_loop()

    def on_sigterm() -> None:
        if controller.has_acted and not down_asked.is_set():
            say(f"Requests get {_SIGTERM_SECONDS} s to finish. Signal again to stop now.")
            down_asked.set()
            loop.call_later(_SIGTERM_SECONDS, signalled.set)
        else:
            signalled.set()

    loop.add_signal_handler(signal.SIGTERM, on_sigterm)


async def _wind_down_when_asked(server: ControlServer, controller: Controller) -> None:
    await server.down_asked.wait()
    say("Taking everything down.")
    await controller.wind_down()


async def _outlast(private: PrivateRay, clock: Clock) -> None:
    await clock.until(lambda: private.has_ended)
    raise Failure("The private Ray has ended, and its engines with it. Was `ray stop` run?")


async def _keep(leadership: Leadership) -> None:
    if (holder := await leadership.keep()) != TAKEN_DOWN:
        raise CannotWork(f"Another controller has taken over this cluster: {holder}.")
    say(f"Stopped by {TAKEN_DOWN}.")


async def _tokens(ray: Ray, is_private: bool) -> tuple[str, ...]:
    """The user's; or those of the engines that run; or a new one."""
    own = split_secrets(os.environ.get(CLUSTER_TOKEN_VARIABLE, ""))
    runs = [] if is_private else await Run.find_all(Nodes(ray, tuple))
    if own and any(own[0] not in run.tokens for run in runs):
        raise Failure(
            f"The engines that run do not know the first token in {CLUSTER_TOKEN_VARIABLE}. "
            "Put their token first, leave the variable unset, or run `warmgate down`."
        )
    return tuple(own or (runs[0].tokens if runs else [secrets.token_urlsafe(32)]))


@contextlib.contextmanager
def _kept_for_status(tokens: tuple[str, ...], port: int) -> Iterator[tuple[str, ...]]:
    path = token_file(port)
    try:
        path.unlink(missing_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(tokens[0])
    except OSError as error:
        say(
            f"warning: {path} cannot be written ({error.strerror}). Commands such as `warmgate "
            f"status` work only if both they and `serve` have {CLUSTER_TOKEN_VARIABLE}."
        )
    try:
        yield tokens
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def _client_keys() -> dict[str, str]:
    keys = {KEYS_VARIABLE: os.environ.get(KEYS_VARIABLE)}
    if name := os.environ.get(KEYS_FILE_VARIABLE):
        keys[KEYS_FILE_VARIABLE] = str(Path(name).absolute())
    return {name: value for name, value in keys.items() if value}
