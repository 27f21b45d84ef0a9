"""warmgate proxy"""

import argparse
import asyncio
import logging
import os
import signal
from pathlib import Path

from msgspec.structs import replace

from ..engine.config.config_file import load_config
from ..engine.config.file_watch import FileWatch
from ..engine.config.spec import Config
from ..engine.node.paths import state_folder
from ..gateway import process
from ..gateway.app import Gateway
from ..gateway.cluster.discovery import Discovery, is_this_machine_alone
from ..routing.balance.policies import PolicyError, load_policy
from ..routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE, secret_for_each
from ..routing.protocol.store_address import NEEDS_STORE
from ..routing.protocol.table import DEFAULT_MAX_REQUESTS, RoutingSettings, Table
from .failure import BadUsage
from .listening import check_files, checked_keys, listen, start_logging, urls, with_keys_apart

_UPSTREAM_KEYS = "WARMGATE_UPSTREAM_KEYS"


def run(args: argparse.Namespace) -> None:
    start_logging()
    file = FileWatch(_load(args.config) if args.config else Config(), args.config, _load)
    if args.policy:
        _check_policy(args.policy)
    settings = _table_of(file, args.policy)
    upstreams, peers = urls(args.upstream, "--upstream"), urls(args.peer, "--peer")
    if not (upstreams or settings.hosted):
        raise BadUsage("Give --upstream at least one URL, or -c a file with a model's `url`.")
    upstream_keys = secret_for_each(os.environ.get(_UPSTREAM_KEYS, ""), len(upstreams))
    if upstream_keys is None:
        raise BadUsage(
            f"{_UPSTREAM_KEYS} must hold one key for all upstreams, or {len(upstreams)} in the "
            "order of --upstream. Leave a place empty for one that takes none, as in `,KEY`."
        )
    cache_ports = args.cache_port * (len(upstreams) if len(args.cache_port) == 1 else 1)
    if cache_ports and len(cache_ports) != len(upstreams):
        order = f"or {len(upstreams)} in the order of --upstream"
        raise BadUsage(f"--cache-port takes one port for all upstreams, {order}.")
    host = args.host or settings.gateway.host
    keys = checked_keys(host, args.no_auth, settings.tenants)
    if peers and not keys.cluster_tokens:
        raise BadUsage(f"--peer needs {CLUSTER_TOKEN_VARIABLE}, the same secret on every gateway.")
    spans_machines = not is_this_machine_alone(peers)
    if spans_machines and file.config.keeps_data_locally:
        raise BadUsage(f"{NEEDS_STORE}.")
    check_files(settings.gateway)
    listener = listen(host, settings.gateway.port if args.port is None else args.port)
    logging.getLogger(__name__).info("Listening on %s port %d", *listener.getsockname()[:2])
    max_requests = args.max_requests or DEFAULT_MAX_REQUESTS
    discovery = Discovery(settings, upstreams, upstream_keys, peers, max_requests, cache_ports)

    async def source(gateway: Gateway, _: object) -> None:
        await asyncio.gather(
            discovery.follow(gateway.apply),
            _follow_file(args, file, discovery, gateway, spans_machines),
        )

    process.run(listener, keys, discovery.key_for, source, state_folder())


def _load(path: Path) -> Config:
    return with_keys_apart(load_config(path, with_models=False), path)


async def _follow_file(
    args: argparse.Namespace,
    file: FileWatch,
    discovery: Discovery,
    gateway: Gateway,
    spans_machines: bool,
) -> None:
    if not args.config:
        return

    def publish(was_asked: bool) -> None:
        # With tenants, the gateway logs the note itself.
        if file.note not in ("", discovery.settings.file_note) and not file.config.tenants:
            logging.getLogger(__name__).warning("%s", file.note)
        discovery.settings = _table_of(file, args.policy)
        discovery.publish(gateway.apply)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, file.ask)
    await file.follow(publish, lambda: spans_machines)


def _table_of(file: FileWatch, policy: str | None) -> Table:
    table = file.config.table(file.name, file.note)
    return replace(table, routing=RoutingSettings(policy)) if policy else table


def _check_policy(name: str) -> None:
    try:
        load_policy(name)
    except PolicyError as error:
        raise BadUsage(f"--policy: {error}") from None
