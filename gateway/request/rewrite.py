"""Sets top-level fields of a body for `prepare.py`, and keeps the others' bytes."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from urllib.parse import unquote_plus, urlencode

import msgspec
from msgspec import Raw
from python_multipart.multipart import parse_options_header

from .. import skim
from .summary import NOTED_FIELDS

# By field: a JSON value, `Raw` for one that is already encoded, or None to remove it.
Changes = Mapping[str, object]

_MOST_SCANNED_BYTES = 2**18  # more could hold up other clients
_WHITESPACE = b" \t\r\n"
_PLAIN_ENDS = {b"%c}" % last for last in b'"]}el0123456789'}  # of a value, and of the body
_MEMBERS = msgspec.json.Decoder(dict[str, Raw])


def rewrite_json(body: list[bytes], changes: Changes, present: Iterable[str]) -> list[bytes]:
    """`body` is a valid JSON object in pieces, and `present` holds those noted fields that it has.

    In a body that is large, or that only Python's `json` can read, a field is not replaced but
    given a second time. vLLM takes the last.
    """
    if not body[0].startswith(b'{"') and json.detect_encoding(body[0]) != "utf-8":
        body = [skim.as_utf8(b"".join(body))]
    is_new = NOTED_FIELDS.issuperset(changes) and changes.keys().isdisjoint(present)
    if not is_new and len(body) == 1 and len(body[0]) <= _MOST_SCANNED_BYTES:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            members = _MEMBERS.decode(body[0])
            for name, value in changes.items():
                if value is None:
                    members.pop(name, None)
                else:
                    members[name] = Raw(_encode(value))
            return [msgspec.json.encode(members)]
    if None in changes.values():
        absent = NOTED_FIELDS.difference(present)
        changes = {n: value for n, value in changes.items() if value is not None or n not in absent}
    if not (added := _encode_members(changes)):
        return body
    if body[-1][-2:] in _PLAIN_ENDS:
        return [*body[:-1], b"%b,%b}" % (body[-1][:-1], added)]
    *before, last = _stripped(body)
    *before, last = _stripped([*before, last[:-1]])
    comma = b"" if last.endswith(b"{") else b","
    return [*before, b"%b%b%b}" % (last, comma, added)]


def rewrite_form(body: list[bytes], changes: Mapping[str, str], content_type: str) -> list[bytes]:
    whole = b"".join(body)
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if boundary is None:
        pairs = whole.split(b"&")
        kept = [p for p in pairs if unquote_plus(_text(p.partition(b"=")[0])) not in changes]
        return [b"&".join([*kept, urlencode(changes).encode()])]
    delimiter = b"\r\n--" + boundary
    preamble, *parts = (b"\r\n" + whole).split(delimiter)
    added = [
        f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}'.encode()
        for name, value in changes.items()
    ]
    kept = [part for part in parts if _name_of(part) not in changes]
    return [delimiter.join([preamble, *added, *kept])[2:]]


def _encode_members(changes: Changes) -> bytes:
    try:
        return msgspec.json.encode(changes)[1:-1]
    except UnicodeError:
        return msgspec.json.encode({n: Raw(_encode(value)) for n, value in changes.items()})[1:-1]


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeError:  # a lone surrogate
        return json.dumps(value, separators=(",", ":")).encode()


def _stripped(pieces: list[bytes]) -> list[bytes]:
    end = len(pieces)
    while not (last := pieces[end - 1].rstrip(_WHITESPACE)):
        end -= 1
    return [*pieces[: end - 1], last]


def _name_of(part: bytes) -> str | None:
    for line in part[: max(0, part.find(b"\r\n\r\n"))].split(b"\r\n"):
        header, _, value = line.partition(b":")
        if header.lower() == b"content-disposition":
            return _text(parse_options_header(value)[1].get(b"name", b""))
    return None


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
