"""warmgate proxy"""

import argparse
import asyncio
import logging
import os
import signal

from ..engine.config.config_file import load_config
from ..engine.config.file_watch import FileWatch
from ..engine.config.spec import Config
from ..engine.node.paths import state_folder
from ..gateway import process
from ..gateway.app import Gateway
from ..gateway.cluster.discovery import Discovery
from ..routing.balance.policies import PolicyError, load_policy
from ..routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE, split_secrets
from ..routing.protocol.table import DEFAULT_MAX_REQUESTS, RoutingSettings, Table
from .failure import BadUsage
from .listening import check_access_log, checked_keys, listen, start_logging, urls

_UPSTREAM_KEYS = "WARMGATE_UPSTREAM_KEYS"


def run(args: argparse.Namespace) -> None:
    start_logging()
    config = load_config(args.config, with_models=False) if args.config else Config()
    if args.policy:
        _check_policy(args.policy)
    settings = _table_of(config, args.policy)
    upstreams, peers = urls(args.upstream, "--upstream"), urls(args.peer, "--peer")
    if not upstreams:
        raise BadUsage("--upstream needs at least one URL.")
    upstream_keys = split_secrets(os.environ.get(_UPSTREAM_KEYS, ""))
    if len(upstream_keys) not in (0, 1, len(upstreams)):
        raise BadUsage(
            f"{_UPSTREAM_KEYS} holds {len(upstream_keys)} keys for {len(upstreams)} upstreams. "
            "Give one for all, or one for each, in the order of --upstream."
        )
    host = args.host or settings.gateway.host
    keys = checked_keys(host, args.no_auth, settings.tenants)
    if peers and not keys.cluster_tokens:
        raise BadUsage(f"--peer needs {CLUSTER_TOKEN_VARIABLE}, the same secret on every gateway.")
    check_access_log(settings.gateway)
    listener = listen(host, settings.gateway.port if args.port is None else args.port)
    logging.getLogger(__name__).info("Listening on %s port %d", *listener.getsockname()[:2])
    max_requests = args.max_requests or DEFAULT_MAX_REQUESTS
    discovery = Discovery(settings, upstreams, upstream_keys, peers, max_requests)

    async def source(gateway: Gateway, _: object) -> None:
        await asyncio.gather(discovery.follow(gateway.apply), _follow_file(args, config, discovery))

    process.run(listener, keys, discovery.key_for, source, state_folder())


async def _follow_file(args: argparse.Namespace, first: Config, discovery: Discovery) -> None:
    if not args.config:
        return
    file = FileWatch(first, args.config, lambda path: load_config(path, with_models=False))

    def on_reload(was_asked: bool) -> None:
        discovery.settings = _table_of(file.config, args.policy)
        discovery.publish()

    file.on_reload, file.on_refusal = on_reload, logging.getLogger(__name__).warning
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, file.ask)
    await file.follow()


def _table_of(config: Config, policy: str | None) -> Table:
    return Table(
        config.gateway,
        RoutingSettings(policy) if policy else config.routing,
        routes=config.routes,
        tenants=config.tenants,
        store=config.store,
        responses=config.responses,
    )


def _check_policy(name: str) -> None:
    try:
        load_policy(name)
    except PolicyError as error:
        raise BadUsage(f"--policy: {error}") from None
