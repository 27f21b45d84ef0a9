"""Reads the engine's own token counts from an answer on its way to the client."""

import re

from ..dialects.chat import USAGE_BYTES, Chat, Tokens
from ..upstream.connection import Head
from .addition import Addition
from .events import event_around, replace_events

_HAS_CHOICE = re.compile(rb'"choices": ?\[\s*\{')


class Meter:
    """It sees all that a writer is given, except the chunks of a stream without any of `marks`."""

    marks: tuple[bytes, ...] = (b'_tokens"',)
    tokens: Tokens | None = None  # as the engine last gave them
    hides_usage = False  # we asked for it, and the client did not
    is_holding = False  # the answer's end, which the writer then leaves open
    extra_events = 0  # those that shared a write with another
    most_cached: int | None = None  # More were computed for this request, by an earlier call.
    addition: Addition | None = None
    _usage_on = b""  # Of a body whose usage is to be corrected.
    _is_stream = _is_error = False
    _before = b""

    def __init__(self, dialect: Chat) -> None:
        self._dialect = dialect
        self._counts: dict[bytes, bytes] = {}

    @property
    def changes_body(self) -> bool:
        return self.most_cached is not None or self.addition is not None

    def begin(self, head: Head) -> None:
        self._is_stream, self._is_error = head.is_event_stream, head.status >= 400
        if not (head.is_json or head.is_event_stream):  # vLLM's embeddings as plain bytes
            self.tokens = self._dialect.usage(head.fields.get(b"metadata", b"")) or self.tokens

    def feed(self, data: bytes, is_last: bool) -> bytes:
        """Takes whole events, or a piece of a body. Returns what the client gets of it."""
        data = self._read(data, is_last)
        if not self.addition or self._is_error:
            return data
        if self._is_stream:
            return self.addition.to_events(data, self.tokens)
        return self.addition.to_body(data, self.tokens) if is_last else data

    def _read(self, data: bytes, is_last: bool) -> bytes:
        if self.most_cached is not None and not self._is_error:
            data = self._corrected(data, is_last, self.most_cached)
        if self._is_error or not data:
            return data
        dialect = self._dialect
        if not self._is_stream:
            self.tokens = dialect.usage(joined := self._before + data) or self.tokens
            self._before = b"" if is_last else joined[-USAGE_BYTES:]
            return data
        self.extra_events += data.partition(b"data:")[2].count(b"\ndata:")
        if not (counts := dialect.counts(data)):
            return data
        self._counts |= counts  # Messages may give the prompt's only in its first event
        self.tokens = dialect.tokens(self._counts)
        if self.hides_usage:
            start, end = event_around(data, data.rfind(dialect.usage_key))
            if not _HAS_CHOICE.search(data, start, end):
                return data[:start] + data[end:]
        return data

    def _corrected(self, data: bytes, is_last: bool, most: int) -> bytes:
        """Only the last usage of a body is the engine's, so a body is held back from there."""
        dialect = self._dialect
        if self._is_stream:
            has_usage = dialect.cached_count in data
            return (
                replace_events(data, lambda one: dialect.with_most_cached(one, most))
                if has_usage
                else data
            )
        data, self._usage_on = self._usage_on + data, b""
        if is_last:
            return dialect.with_most_cached(data, most)
        at = data.rfind(dialect.usage_key)
        at = at if at >= 0 else max(0, len(data) - len(dialect.usage_key))
        self._usage_on = data[at:]
        return data[:at]
