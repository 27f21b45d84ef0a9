"""The gateway's own errors, in the shapes that the OpenAI and Anthropic SDKs understand."""

from typing import Any

import orjson
from aiohttp import web

from .dialects.chat import CHAT, Chat

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """Messages name the cause and the way out, and never quote a prompt or a secret."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message.encode(errors="replace").decode()
        self.param = param
        self.headers = headers or {}

    @property
    def error(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = self.code if self.code == "insufficient_quota" else _TYPES.get(self.status, kind)
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def response(self, dialect: Chat = CHAT, id: str = "") -> web.Response:
        return json_response(
            dialect.error_body(self.error, self.status, id), self.status, self.headers
        )


def json_response(
    document: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=orjson.dumps(document), status=status, headers=headers, content_type="application/json"
    )


def over_limit(status: int, what: str, limit: str, value: float) -> Refusal:
    message = f"{what}: the limit is gateway.limits.{limit} = {value:.12g}."
    headers = {"Retry-After": "1"} if status == 429 else None
    return Refusal(status, f"{limit}_exceeded", message, headers=headers)


def unavailable(code: str, message: str) -> Refusal:
    return Refusal(503, code, message, headers={"Retry-After": "1"})


def wrong_key(problem: str, challenge: str = "Bearer") -> Refusal:
    return Refusal(401, "invalid_api_key", f"{problem}.", headers={"WWW-Authenticate": challenge})


def not_supported(what: str, instead: str, param: str | None = None) -> Refusal:
    return Refusal(400, "not_supported", f"{what} not supported. {instead}", param=param)


def no_background(param: str | None = None) -> Refusal:
    return not_supported("Background responses are", "Stream the response instead.", param)


def no_stored_responses(param: str | None = None) -> Refusal:
    instead = (
        "Set `responses.keep_days` in the gateway's file to have them, or send the whole "
        "conversation in `input` with `store: false`."
    )
    return not_supported("Stored responses are off, and so", instead, param)


def store_away() -> Refusal:
    return unavailable(
        "store_unavailable",
        "The store that keeps responses cannot be used now. Try again, or send the whole "
        "conversation in `input` with `store: false`.",
    )


def check_method(request: web.BaseRequest, *allowed: str) -> None:
    if request.method not in allowed:
        message = f"This route takes {allowed[0]}."
        raise Refusal(405, "method_not_allowed", message, headers={"Allow": ", ".join(allowed)})
