"""Reads JSON of very many values without making an object of each, which takes 100 bytes."""

import itertools
import json
from array import array
from typing import Any

import msgspec
from msgspec import Raw, Struct

_NO_MARKS = bytes(set(range(256)) - set(b"[{,"))
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SLICE_BYTES = 2**18
_LONGEST_FIELD_BYTES = 2**16


class Fields(Struct):
    """The top-level fields that the gateway itself looks at."""

    model: Raw = Raw()
    stream: Raw = Raw()
    stream_options: Raw = Raw()
    cache_salt: Raw = Raw()
    priority: Raw = Raw()
    prompt_cache_key: Raw = Raw()
    prompt_cache_options: Raw = Raw()
    diagnostics: Raw = Raw()
    previous_response_id: Raw = Raw()
    background: Raw = Raw()
    conversation: Raw = Raw()
    context_management: Raw = Raw()
    store: Raw = Raw()
    kv_transfer_params: Raw = Raw()
    ec_transfer_params: Raw = Raw()
    vllm_xargs: Raw = Raw()


def most_values(body: bytes) -> int:
    """Each value but the first follows one of three marks. Those within strings count too."""
    return len(body.translate(None, _NO_MARKS))


def as_utf8(body: bytes) -> bytes:
    encoding = json.detect_encoding(body)
    return body if encoding == "utf-8" else body.decode(encoding, "replace").encode()


def read_fields(body: bytes) -> dict[str, Any]:
    """Those of `Fields` that it has. Raises what `msgspec.json.decode` does."""
    try:
        fields = msgspec.json.decode(body, type=Fields)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # vLLM also takes NaN, Infinity and lone surrogates.
        strict = body.replace(b"NaN", b"1.0").replace(b"Infinity", b"1.000000")
        strict = strict.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")
        fields = msgspec.json.decode(strict, type=Fields)
    return {
        name: read_field(bytes(raw)) for name, raw in msgspec.structs.asdict(fields).items() if raw
    }


def read_field(encoded: bytes) -> Any:
    """One that is too long to be meant is read as a value that no field accepts."""
    return json.loads(encoded) if len(encoded) <= _LONGEST_FIELD_BYTES else [None]


def depth_of(body: bytes) -> int:
    """Of a valid JSON object."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEPS, _NO_STRUCTURE).replace(b'""', b"")
    depth = deepest = in_string = 0
    for start in range(0, len(marks), _SLICE_BYTES):
        parts = marks[start : start + _SLICE_BYTES].split(b'"')
        # Siblings are as deep as each other, so `][` can go.
        steps = b"".join(parts[in_string::2]).replace(b"\xff\x01", b"")
        in_string ^= (len(parts) - 1) % 2
        deepest = max(deepest, max(itertools.accumulate(array("b", steps), initial=depth)))
        depth += 2 * steps.count(1) - len(steps)
    return deepest
