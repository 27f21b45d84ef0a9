"""What every command that listens does first: check the keys, and take the port."""

import errno
import logging
import os
import socket
from pathlib import Path

from yarl import URL

from ..engine.config.errors import FileError
from ..engine.config.file_watch import Poller
from ..engine.config.spec import Config
from ..gateway.cluster.discovery import parse_url
from ..gateway.server.tls import load_certificate
from ..gateway.tenants.keys import Keys, KeysError, check_apart
from ..routing.protocol.table import GatewaySettings
from ..routing.protocol.tenants import Tenant
from .failure import BadUsage, Failure


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("warmgate").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes bodies


def checked_keys(
    host: str, no_auth: bool, tenants: tuple[Tenant, ...] | None, tenants_only: bool = False
) -> Keys:
    """`tenants` is None where a controller will send them."""
    try:
        keys = Keys(os.environ, Poller, tenants, tenants_only)
        keys.check_exposure(host, no_auth)
    except KeysError as error:
        raise BadUsage(error) from None
    return keys


def with_keys_apart(config: Config, path: Path) -> Config:
    try:
        check_apart(os.environ, config.tenants)
    except KeysError as error:
        raise FileError(f"{path}: {error}") from None
    return config


def check_files(settings: GatewaySettings) -> None:
    try:
        if settings.tls:
            load_certificate(settings.tls)
    except ValueError as error:
        raise BadUsage(f"gateway.tls: {error}.") from None
    try:
        if settings.access_log not in (None, "-"):
            open(str(settings.access_log), "ab").close()
    except OSError as error:
        problem = f"{settings.access_log} cannot be written: {error.strerror}"
        raise BadUsage(f"gateway.access_log: {problem}.") from None


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            problem = f"Port {port} is in use on {host}. Stop what listens there, or set {flag}."
        elif number == errno.EACCES:
            problem = f"Port {port} needs privileges. Set {flag} to 1024 or more."
        else:
            problem = f"{host} is not an address of this machine. Set --host to one, or to 0.0.0.0."
        raise Failure(problem) from None


def urls(values: list[str], flag: str) -> list[URL]:
    try:
        parts = [part.strip() for value in values for part in value.split(",")]
        return [parse_url(part) for part in parts if part]
    except ValueError as error:
        raise BadUsage(f"{flag}: {error}") from None
