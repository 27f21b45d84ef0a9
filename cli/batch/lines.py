"""What a line of the input asks for, or what is wrong with it."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ...routing.cache.key import Api, read_prompt
from ..failure import BadUsage

# Nothing in such a path can name another host, or climb out of the gateway's own path.
_PATH = re.compile(r"(/[\w~-][\w.~-]*)+/?(\?[\w.~=&%+,-]*)?", re.ASCII)
_APIS = {"/v1/responses": Api.RESPONSES, "/v1/messages": Api.MESSAGES}
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
_SHAPE = "Write one JSON object on each line, with custom_id, method, url and body."

# No text decodes to a lone surrogate, so one marks the line that had bad bytes.
codecs.register_error("warmgate.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class Request(NamedTuple):
    number: int  # of its line
    custom_id: str
    digest: str  # of what it asks, however that is spelled
    model: str
    path: str
    body: bytes
    prefix: bytes  # Sorted by this, prompts with a common start are neighbours.


class BadLine(NamedTuple):
    number: int
    custom_id: str | None
    digest: str
    problem: str


def read_lines(file: io.BufferedReader) -> Iterator[Request | BadLine]:
    start = file.peek(8)[:8]
    if start.startswith(_PACKED):
        raise BadUsage(f"{file.name}: it is compressed. Unpack it first.")
    with io.TextIOWrapper(file, json.detect_encoding(start), "warmgate.mark") as text:
        for number, line in enumerate(text, 1):
            # Files that were joined have a byte order mark in the middle.
            if line := line.lstrip("\ufeff").strip():
                yield parse_line(number, line)


def parse_line(number: int, text: str) -> Request | BadLine:
    try:
        line = msgspec.json.decode(text)
        return _read_object(number, line)
    except UnicodeError:
        problem = "It has bytes that are not UTF-8. Save the file as UTF-8."
    except RecursionError:
        problem = "Its JSON is nested too deeply. Make it flatter."
    except msgspec.DecodeError as error:
        problem = f"It is not JSON ({str(error).removeprefix('JSON is malformed: ')}). {_SHAPE}"
    return BadLine(number, None, "", problem)


def _read_object(number: int, line: Any) -> Request | BadLine:
    if not isinstance(line, dict):
        return BadLine(number, None, "", f"It is not a JSON object. {_SHAPE}")
    custom_id, method = line.get("custom_id"), line.get("method", "POST")
    path, body = line.get("url"), line.get("body")
    if not isinstance(custom_id, str) or not custom_id:
        problem = 'It needs a custom_id that is text in quotes, such as "request-1".'
        return BadLine(number, None, "", problem)
    asked = msgspec.json.encode([custom_id, method, path, body], order="sorted")
    digest = xxh3_128_hexdigest(asked)
    if str(method).upper() != "POST":
        problem = f"Its method must be POST, not {str(method)[:20]!r}."
    elif not isinstance(path, str) or not _PATH.fullmatch(path):
        problem = "Its url must be a path on the gateway, such as /v1/chat/completions."
    elif not isinstance(body, dict):
        problem = "Its body must be a JSON object."
    else:
        if body.get("stream"):  # A line of the output holds a whole answer.
            del body["stream"]
            body.pop("stream_options", None)
        model, data = str(body.get("model", "")), msgspec.json.encode(body)
        return Request(number, custom_id, digest, model, path, data, _prefix(model, path, body))
    return BadLine(number, custom_id, digest, problem)


def _prefix(model: str, path: str, body: dict[str, Any]) -> bytes:
    """The hashes by which the gateway routes. Half of each is enough to sort by."""
    seed = xxh3_64_intdigest(model.encode())
    hashes = read_prompt(body, seed, _APIS.get(path, Api.CHAT)).hashes
    return b"".join((one >> 32).to_bytes(4) for one in (seed, *hashes))
