"""warmgate serve: everything that can be checked before Ray starts, and the start of Ray."""

import argparse
import asyncio
import contextlib
import functools
import os
import signal
import socket
from pathlib import Path

from ..engine.config.config_file import load_config
from ..engine.config.file_watch import FileWatch
from ..engine.config.spec import Config
from ..engine.config.vllm_line import Line
from ..engine.node.find_vllm import find_vllm
from ..engine.node.paths import log_folder
from ..gateway.tenants.keys import KEYS_VARIABLE
from ..routing.protocol.table import DEFAULT_CONTROL_PORT
from .failure import BadUsage, Failure
from .line import given_line, notices_of, with_flags
from .listening import check_files, checked_keys, listen, with_keys_apart
from .on_ray import ray_for
from .supervisor import supervise
from .tables import say

_SPARE_CONTROL_PORTS = range(8801, 8900)


def run(args: argparse.Namespace) -> None:
    if line := given_line(args):
        args.config = None  # a file of vLLM's is read once, as vLLM does
        _take_up(line, is_private=not args.ray_address)
    config = line.config if line else _load(args, args.config)
    for notice in notices_of(line or Line(config)):
        say(f"notice: {notice}")
    settings = config.gateway
    checked_keys(settings.host, args.no_auth or args.no_gateways, config.tenants)
    if not args.ray_address:
        _check_this_machine(config, args)
    control = _control_listener(args, settings.port)
    port, supervisor = control.getsockname()[1], None
    log = log_folder(port) / "ray.log"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.config:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    if args.ray_address:
        control.close()  # while Ray is away, `status` should be refused and not left waiting
        config, supervisor = supervise(config)
    file = FileWatch(config, args.config, functools.partial(_load, args))
    with contextlib.suppress(KeyboardInterrupt), ray_for(args.ray_address, log) as private:
        from .serving import Start, serve

        held = control if private else None
        asyncio.run(serve(Start(file, args, port, held, private, supervisor)))


def _load(args: argparse.Namespace, path: Path) -> Config:
    return with_flags(
        with_keys_apart(load_config(path, runs_here=not args.ray_address), path), args
    )


def _take_up(line: Line, is_private: bool) -> None:
    """Gateways and a private Ray take these from our environment."""
    if line.api_keys:
        os.environ[KEYS_VARIABLE] = "\n".join([*line.api_keys, os.environ.get(KEYS_VARIABLE, "")])
    if line.cards and is_private:
        # vLLM counts them among the cards that are visible.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = {str(index): card for index, card in enumerate(visible) if card}
        if names and any(card.isdecimal() and card not in names for card in line.cards):
            raise BadUsage(
                f"--device-ids counts the {len(names)} cards of CUDA_VISIBLE_DEVICES from 0."
            )
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names.get(c, c) for c in line.cards)


def _check_this_machine(config: Config, args: argparse.Namespace) -> None:
    for spec in config.models:
        found = find_vllm(spec.executable, {**os.environ, **spec.env_on(os.environ)})
        if spec.loads_weights and found.problem:
            raise Failure(found.problem)
    if not args.no_gateways:
        check_files(config.gateway)
        listen(config.gateway.host, config.gateway.port).close()


def _control_listener(args: argparse.Namespace, gateway_port: int) -> socket.socket:
    port = args.control_port or DEFAULT_CONTROL_PORT
    # On a cluster that outlives us, its gateways must find the next controller at the same port.
    may_move = not args.control_port and not args.ray_address
    if port == gateway_port and not may_move:
        raise BadUsage(f"The gateway and the controller cannot share {port}. Set --control-port.")
    for candidate in (port, *_SPARE_CONTROL_PORTS) if may_move else ():
        with contextlib.suppress(Failure):
            if candidate != gateway_port:
                return listen("127.0.0.1", candidate)
    return listen("127.0.0.1", port, "--control-port")
