"""Asks a controller, with the token from the environment or from the file that `serve` left."""

import contextlib
import http.client
import os
import socket
import time
from collections.abc import Iterator
from urllib.parse import urlencode, urlsplit

import msgspec

from ..engine.node.paths import state_folder, token_file
from ..engine.node.storage import why_unwritable
from ..routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE, split_secrets
from ..routing.protocol.status import Status
from ..routing.protocol.table import DEFAULT_CONTROL_PORT
from .failure import BadUsage, Failure

_AWAY_SECONDS = 30
_SCHEMES: dict[str, tuple[type[http.client.HTTPConnection], int]] = {
    "http": (http.client.HTTPConnection, DEFAULT_CONTROL_PORT),
    "https": (http.client.HTTPSConnection, http.client.HTTPS_PORT),
}


class NoController(Failure):
    pass


def ask(
    url: str | None, method: str, path: str, data: bytes | None = None, /, **query: object
) -> bytes:
    url = url or f"http://127.0.0.1:{DEFAULT_CONTROL_PORT}"
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kind, usual_port = _SCHEMES[parts.scheme]
        host, port = parts.hostname or "", parts.port or usual_port
    except (KeyError, ValueError):
        raise BadUsage(f"--controller: {url} is not a URL like http://host:8001") from None
    tokens = split_secrets(os.environ.get(CLUSTER_TOKEN_VARIABLE, ""))[:1]
    with contextlib.suppress(OSError):
        # The file is for a controller on this machine, and its token goes nowhere else.
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
        tokens.append(token_file(port).read_text())
    for token in tokens or [""]:
        connection = kind(host, port, timeout=90)
        try:
            headers = {"Authorization": f"Bearer {token}"}
            connection.request(method, f"{path}?{urlencode(query)}", data, headers)
            reply = connection.getresponse()
            body = reply.read()
        except (OSError, http.client.HTTPException):
            raise NoController(
                f"No controller answers at {url}. Is `warmgate serve` running? "
                "If it has another control port, pass --controller."
            ) from None
        finally:
            connection.close()
        # The controller's errors are plain text, and it serves no page.
        is_page = reply.headers.get_content_type() == "text/html"
        if is_page or (reply.status != 200 and body.startswith((b"{", b"<"))):
            raise Failure(f"{url} is not a controller. Give the URL of serve's control port.")
        if reply.status == 200:
            return body
        if reply.status != 401:
            raise Failure(body.decode(errors="replace"))
    problem = f"{url} does not accept our token. Set {CLUSTER_TOKEN_VARIABLE} to the cluster's."
    if why := why_unwritable(state_folder()):
        problem += f" `serve` cannot leave it in {state_folder()} ({why})."
    raise Failure(problem)


def follow_status(url: str | None) -> Iterator[Status]:
    """Again and again, also across a restart of the controller."""
    answered = time.monotonic()
    while True:
        try:
            status = msgspec.json.decode(ask(url, "GET", "/status"), type=Status)
        except NoController:
            if time.monotonic() - answered > _AWAY_SECONDS:
                raise
        else:
            answered = time.monotonic()
            if status.models:  # or else it has not yet looked at what runs
                yield status
        time.sleep(0.25)
