"""Chat, completions and every other route in OpenAI's older style. The other APIs vary this."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import orjson
from msgspec import Struct

from ...routing.cache.key import Api
from ...routing.outcome import End

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
_COUNT = re.compile(rb'"(\w+_tokens)": ?(\d{1,12})')
USAGE_BYTES = 1024


class Tokens(Struct, frozen=True, gc=False):
    prompt: int
    cached: int  # of the prompt's
    completion: int


class Chat:
    api = Api.CHAT
    generates = True
    can_abort = True  # an engine that is ending may give an answer that only looks whole
    id_headers: tuple[str, ...] = ("x-request-id",)  # in which an answer names its request
    # Only an event or a body with one of these is parsed, to see if it is an error or an abort.
    marks: tuple[bytes, ...] = (b'"error"', b'"abort"')
    last_event = re.compile(rb"(?:^|[\r\n])data: ?\[DONE\]\s")
    finish_reason = re.compile(rb'"finish_reason": ?"(?!.*"finish_reason": ?null)', re.DOTALL)
    usage_key = b'"usage":'
    prompt_counts: tuple[bytes, ...] = (b"prompt_tokens",)
    cached_count = b"cached_tokens"
    reply_count = b"completion_tokens"
    written_counts: tuple[bytes, ...] = (b"created_cache_tokens",)  # The first that it has.
    # With these, an engine prefills a request and stops.
    for_one_token: Mapping[str, object] = MappingProxyType(
        {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0, "stream_options": None}
    )
    opening_events, closing_events = 1, 1  # of a usual stream, those that carry no token

    def trouble(self, name: bytes, event: Json) -> End | None:
        if name == b"error" or event.get("error") or event.get("type") == "error":
            return End.ERROR
        return End.ABORTED if self.is_aborted(event) else None

    def is_aborted(self, document: Json) -> bool:
        """vLLM gives up its answers on SIGTERM, in a way that clients would take for an end."""
        return any(one.get("finish_reason") == "abort" for one in document.get("choices") or ())

    def may_be_aborted(self, body: bytes) -> bool:
        return body.find(self.marks[-1]) >= 0

    def has_output(self, events: bytes) -> bool:
        """Whether these show that the prefill is done."""
        return True

    def usage(self, tail: bytes) -> Tokens | None:
        """None where the answer does not say."""
        return self.tokens(self.counts(tail))

    def counts(self, data: bytes) -> dict[bytes, bytes]:
        """From the last usage in it. What a client or a model can write comes before that."""
        at = data.rfind(self.usage_key)
        return dict(_COUNT.findall(data, at, at + USAGE_BYTES)) if at >= 0 else {}

    def tokens(self, counts: dict[bytes, bytes]) -> Tokens | None:
        prompt, reply = 0, int(counts.get(self.reply_count, 0))
        for name in self.prompt_counts:
            prompt += int(counts.get(name, 0))
        # Some servers give only a total for reranking.
        prompt = prompt or max(0, int(counts.get(b"total_tokens", 0)) - reply)
        if not (prompt or reply):
            return None
        cached = counts.get(self.cached_count)
        return Tokens(prompt, min(prompt, int(cached)) if cached else 0, reply)

    def with_most_cached(self, data: bytes, most: int) -> bytes:
        """In its last usage, the cached tokens beyond that count as written to the cache."""
        counts = self.counts(data)
        if (excess := int(counts.get(self.cached_count, 0)) - most) <= 0:
            return data
        written = next((name for name in self.written_counts if name in counts), b"")
        added = {self.cached_count: -excess, written: excess}
        at = data.rfind(self.usage_key)
        usage = _COUNT.sub(
            lambda one: b'"%b":%d' % (one[1], int(one[2]) + added.pop(one[1], 0)),
            data[at : at + USAGE_BYTES],
        )
        return data[:at] + usage + data[at + USAGE_BYTES :]

    def error_body(self, error: Json, status: int, request_id: str) -> Json:
        return {"error": error}

    def error_event(self, error: Json, status: int, tail: bytes) -> bytes:
        """The last event of a stream that cannot go on. The SDKs raise on it."""
        return b"data: %b\n\n" % orjson.dumps({"error": error})


class Pooling(Chat):
    """Embeddings and scores. They can be large, and have no finish reason."""

    generates = can_abort = False


class CohereEmbed(Pooling):
    usage_key = b'"billed_units":'
    prompt_counts = (b"input_tokens", b"image_tokens")


CHAT = Chat()
