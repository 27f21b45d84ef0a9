"""The two ASGI middlewares. Each installs its part at the start, and reads a gateway's header."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from . import salts

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Any, Send], Awaitable[None]]

REPORT_PATH = "/warmgate/privacy"
SALT_HEADER, HOSTS_HEADER = b"x-warmgate-salt", b"x-warmgate-media-hosts"
# vLLM is started with this as its only allowed domain, so it fetches nothing until it is guarded.
NO_DOMAIN = "warmgate.invalid"
_TAKE_NO_SALT = ("/v2/embed", "/v1/audio/")

_log = logging.getLogger("vllm.warmgate")  # vLLM shows only the loggers under its own name
_warnings: list[str] = []


def _warn(what: str, error: Exception) -> None:
    _warnings.append(f"{what} ({error!r})")
    _log.warning("warmgate %s", _warnings[-1])


class Salts:
    def __init__(self, app: App) -> None:
        self.app = app
        self._salts_prompts = False

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._install(scope)
        elif scope["path"] == REPORT_PATH:
            return await _send_json(send, 200, {"warning": ", and ".join(_warnings)})
        salt = dict(scope.get("headers", ())).get(SALT_HEADER, b"").decode()
        if salt and not self._salts_prompts and scope["path"].startswith(_TAKE_NO_SALT):
            message = "This vLLM cannot keep a tenant's cache private on this route."
            error = {"message": message, "type": "invalid_request_error", "code": "not_supported"}
            return await _send_json(send, 400, {"error": error})
        salts.current.set(salt)
        await self.app(scope, receive, send)

    def _install(self, scope: Message) -> None:
        try:
            salts.salt_prompts(scope["app"].state.engine_client)
            self._salts_prompts = True
        except Exception as error:
            _warn("refuses private tenants on routes that take no salt", error)
        try:
            salts.salt_media(scope["app"].state.engine_client)
        except Exception as error:
            _warn("cannot keep tenants apart in its caches of media", error)


class MediaGuard:
    def __init__(self, app: App) -> None:
        self.app = app
        self._listed: list[str] = []

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                from . import media

                await media.install(self._listed)
                domains = scope["app"].state.engine_client.model_config.allowed_media_domains
                if domains == [NO_DOMAIN]:
                    domains.clear()
            except Exception as error:
                _warn("fetches media only from its `allowed_media_domains`", error)
        elif (listed := dict(scope["headers"]).get(HOSTS_HEADER)) is not None:
            # It is the same for all requests, and vLLM fetches in threads that know of none.
            self._listed[:] = listed.decode().lower().split(",")
        await self.app(scope, receive, send)


async def _send_json(send: Send, status: int, document: Message) -> None:
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(document).encode()})
