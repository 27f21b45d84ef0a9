"""JSON one level deep. Values stay text, so a large one costs a copy and nothing more."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

_OBJECT, _LIST = msgspec.json.Decoder(dict[str, Raw]), msgspec.json.Decoder(list[Raw])

Members = dict[str, bytes]


def encode(document: Any) -> bytes:
    """Half a surrogate pair, which JSON allows and UTF-8 does not, becomes an escape again."""
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def members(text: bytes | Raw) -> Members | None:
    """None if it is no object."""
    try:
        return {name: bytes(value) for name, value in _OBJECT.decode(text).items()}
    except msgspec.ValidationError:
        return None
    except (ValueError, RecursionError):
        found = _parse_slowly(bytes(text))
        return {name: encode(one) for name, one in found.items()} if type(found) is dict else None


def elements(text: bytes) -> list[Raw]:
    try:
        return _LIST.decode(text)
    except (ValueError, RecursionError):
        return [Raw(encode(one)) for one in _parse_slowly(text) or ()]


def text_of(value: bytes | None) -> str | None:
    """None if it is no string."""
    return _parse_slowly(value) if value and value.startswith(b'"') else None


def as_object(values: Mapping[str, bytes]) -> bytes:
    return b"{%b}" % b",".join(b"%b:%b" % (encode(name), one) for name, one in values.items())


def as_list(values: Iterable[bytes | Raw]) -> bytes:
    return b"[%b]" % b",".join(values)


def joined(lists: Iterable[bytes]) -> bytes:
    return as_list(filter(None, (one[1:-1].strip() for one in lists)))


def _parse_slowly(text: bytes) -> Any:
    """vLLM also takes and gives NaN and lone surrogates, which only this parser does."""
    try:
        return json.loads(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
