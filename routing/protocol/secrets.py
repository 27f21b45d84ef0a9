"""Secrets as they are written down and compared, the same way in every process."""

import hashlib
import re
from collections.abc import Iterable

CLUSTER_TOKEN_VARIABLE = "WARMGATE_CLUSTER_TOKEN"

_INVISIBLE = re.compile("[\ufeff\u200b]")  # files that were joined have a BOM in the middle
# A mark that starts a word or that words follow. Inside a word, as in `a#b`, it is part of a key,
# and so are two slashes that begin a word of base64.
_COMMENT = re.compile(
    r"(?:^|(?<=[\s,]))(?:[#;]|//(?![A-Za-z0-9+/=]{4,}(?:[\s,]|$)))|(?:#|//|;)\s+(?=[^\s,#])"
)
# As in `key#my note`: that may be a key with a space, and what follows may be more of a comment.
_MAYBE_COMMENT = re.compile(r"(#|//|;).*\s")


def split_secrets(text: str) -> list[str]:
    """Secrets are separated by commas or lines. No word of a comment is ever one."""
    return list(filter(None, _places(text)))


def secret_for_each(text: str, count: int) -> list[str] | None:
    """One for all, or one in each place, where an empty place has none. None if it is neither."""
    secrets, places = split_secrets(text), _places(text)
    if len(secrets) == count:
        return secrets
    if len(places) == count:
        return places
    return (secrets or [""]) * count if len(places) == 1 or not secrets else None


def _places(text: str) -> list[str]:
    places: list[str] = []
    for line in re.split("\r\n?|\n", _INVISIBLE.sub("", text).rstrip()):
        content, *comment = _COMMENT.split(line, 1)
        if comment and not content.strip():
            continue
        for part in ",".join(content.splitlines()).split(","):
            places.append(secret := part.strip())
            if _MAYBE_COMMENT.search(secret):
                break
    return places


def bearer(authorization: str) -> str:
    scheme, _, secret = authorization.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def key_hash(secret: str) -> str:
    """As the file holds a tenant's key."""
    return "sha256:" + hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


class SecretSet:
    """Looks up digests, so that the time it takes reveals neither a secret's text nor length."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._digests = frozenset(map(key_hash, secrets))

    def accepts(self, offered: str) -> bool:
        return key_hash(offered) in self._digests
