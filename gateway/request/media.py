"""The media in a body: the hosts from which an engine would fetch them, and their `uuid`s."""

import hmac
import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from ..errors import Refusal

# The fields in which one of vLLM's routes takes messages or their parts.
_FIELDS = frozenset(
    "messages system input inputs previous_input_messages query queries documents items "
    "data_1 data_2 text_1 text_2".split()
)
_URLS = ("image_url", "audio_url", "video_url", "file_url", "source")
_MEDIA_KEYS = frozenset({*_URLS, "uuid"})
_MOST_HOSTS = 32
# Strict, since parsers disagree on where the host of an odd URL is.
_URL = re.compile(
    r"https?://(?:[\w.~%!$&'()*+,;=:-]*@)?(?:([\w.-]{1,253})|\[([\da-f:.]{2,45})\])(?::\d*)?(?:[/?#]|\Z)",
    re.ASCII | re.IGNORECASE,
)
_MAY_BE_MEDIA = re.compile(rb'"(?:\w{4,5}_)?url"\s*:\s*"(?!data:)|"(?:uuid|images)"\s*:')
_ESCAPED_LETTER = re.compile(rb"\\u00([5-7][\da-fA-F])")


class Media(Struct, frozen=True, gc=False):
    hosts: tuple[str, ...] = ()
    rewritten: dict[str, bytes] = {}  # fields as JSON, with `uuid`s that are the tenant's own


def read_media(document: dict[str, Any], body: bytes, owner: str) -> Media | None:
    """vLLM keys its caches by a `uuid`, whoever sent it. So each gets `owner` mixed in."""
    urls = list(images) if type(images := document.get("images")) is list else []
    with_uuids = set()
    for name in _FIELDS.intersection(document):
        for part in _media_parts(document[name]):
            urls += (_url_in(part.get(key)) for key in _URLS)
            if owner and part.get("uuid") is not None:
                with_uuids.add(name)
    if not (urls or with_uuids):
        return None
    hosts = tuple(dict.fromkeys(filter(None, map(_host_of, urls))))
    if len(hosts) > _MOST_HOSTS:
        raise _refusal(f"A request may take media from at most {_MOST_HOSTS} hosts.")
    exact = json.loads(body) if with_uuids else {}  # The fast parser rounds huge integers.
    return Media(hosts, {name: _with_own_uuids(exact[name], owner) for name in with_uuids})


def check_no_media(body: bytes) -> None:
    """Of a body with too many values to be gone through."""
    if _MAY_BE_MEDIA.search(_ESCAPED_LETTER.sub(lambda at: bytes([int(at[1], 16)]), body)):
        raise _refusal("A body of so many values cannot have media by a URL or with a `uuid`.")


def _media_parts(value: object) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if type(one := pending.pop()) is dict:
            if len(one) == 2 and "role" in one and type(one.get("content")) is str:
                continue  # Nearly every message is so plain.
            if not _MEDIA_KEYS.isdisjoint(one):
                yield one
                pending.append(one.get("source"))
            if type(content := one.get("content")) in (list, dict):
                pending.append(content)
            if "output" in one:
                pending.append(one["output"])
        elif type(one) is list and one and type(one[0]) is not int:  # Those are token ids.
            pending += one


def _url_in(value: object) -> object:
    return value.get("url") if type(value) is dict else value


def _host_of(url: object) -> str:
    if type(url) is not str or url[:2048].lstrip()[:4].lower() != "http":
        return ""
    if not (found := _URL.match(url)):
        raise _refusal("A media URL is not like https://host/path, with its host in ASCII.")
    return (found[1] or found[2]).lower()


def _with_own_uuids(field: object, owner: str) -> bytes:
    for part in _media_parts(field):
        if part.get("uuid") is not None:
            sent = json.dumps(part["uuid"]).encode()
            part["uuid"] = hmac.digest(owner.encode(), sent, "sha256")[:16].hex()
    return json.dumps(field, separators=(",", ":")).encode()


def _refusal(problem: str) -> Refusal:
    return Refusal(
        400, "invalid_media", f"{problem} You can also send the media itself, as a data: URL."
    )
