"""The gateway's own errors, in the shapes that the OpenAI and Anthropic SDKs understand."""

from typing import Any

import orjson
from aiohttp import web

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

    def document(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": self.message,
            "type": _TYPES.get(self.status, kind),
            "param": self.param,
            "code": self.code,
        }
        return {"error": error}

    def response(self, dialect: str = "openai") -> web.Response:
        document = self.document()
        if dialect == "anthropic":
            document = {"type": "error", **document}
        return json_response(document, self.status, self.headers)

    def event(self, dialect: str, sequence_number: int) -> bytes:
        """The last event of a stream that cannot go on. Every SDK raises on it."""
        document = self.document()
        if dialect == "openai":
            return b"data: %b\n\n" % orjson.dumps(document)
        if dialect == "responses":
            document |= {**document["error"], "sequence_number": sequence_number}
        return b"event: error\ndata: %b\n\n" % orjson.dumps({**document, "type": "error"})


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


def not_supported(what: str, instead: str, param: str | None = None) -> Refusal:
    return Refusal(400, "not_supported", f"{what} not supported. {instead}", param=param)


def stored_responses(param: str | None = None) -> Refusal:
    return not_supported(
        "Stored and background responses are",
        "They would live in one replica's memory. Send the whole conversation in `input`.",
        param,
    )
