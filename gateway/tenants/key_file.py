"""The file of clients' keys, which may be read while it is half written."""

import json
from collections.abc import Collection

from ...routing.protocol.secrets import split_secrets

_UNGUESSABLE = 16  # characters of a key's start, at which it is no easier to guess than a key


def read_keys(data: bytes, earlier: Collection[str]) -> tuple[list[str], bool]:
    """The keys, and whether a last one was left out because it looks cut off.

    `earlier` are those that the file has held before. Many tools write no last line break, so the
    lack of one proves nothing by itself.
    """
    text = data.decode(json.detect_encoding(data), "replace")
    keys = split_secrets(text)
    is_unfinished = keys != split_secrets(f"{text}x") and text.endswith(tuple(keys[-1:]))
    is_cut = is_unfinished and _is_stump(keys[-1], keys[:-1], earlier)
    # Two slashes can begin a key, but before a known one they were meant to revoke it.
    whole = keys[: len(keys) - is_cut]
    return [key for key in whole if not (key.startswith("//") and key[2:] in earlier)], is_cut


def _is_stump(key: str, others: Collection[str], earlier: Collection[str]) -> bool:
    if key in earlier or key in others:
        return False
    is_short = len(key) < min(_UNGUESSABLE, min(map(len, earlier), default=0))
    return is_short or any(other.startswith(key) for other in (*others, *earlier))
