"""A line of the output, in the format of OpenAI's Batch API."""

from typing import Any

import msgspec
from msgspec import Struct

# The rest of an id is its request's digest. So the output alone says what it answers.
_ID = "batch_req_wg"
_START = b'{"id":"' + _ID.encode()


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class Error(Struct):
    code: str
    message: str


class _Status(Struct):
    status_code: int


class Record(Struct):
    """What a later run needs of a line."""

    id: str
    custom_id: str
    response: _Status | None

    @property
    def digest(self) -> str:
        return self.id.removeprefix(_ID)

    @property
    def has_failed(self) -> bool:
        return not self.response or self.response.status_code >= 300


def encode(custom_id: str, digest: str, result: Response | Error) -> bytes:
    response, error = (None, result) if isinstance(result, Error) else (result, None)
    line = {"id": _ID + digest, "custom_id": custom_id, "response": response, "error": error}
    return msgspec.json.encode(line) + b"\n"


def decode(line: bytes) -> Record | None:
    """None unless it is a whole line of ours."""
    try:
        record = msgspec.json.decode(line, type=Record)
    except (ValueError, RecursionError):
        return None
    return record if record.id.startswith(_ID) else None


def is_cut_off(line: bytes) -> bool:
    """Whether a run could have left this when it was killed as it wrote."""
    return not line.endswith(b"\n") and _START.startswith(line[: len(_START)])
