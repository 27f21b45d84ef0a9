"""One broken stream: what its client has, and how a given replica is to go on from there.

The first of three ways that is open is taken:

1. Replay. The engine noted its token ids, and another carries on from those. Most answers can.
2. Continuation. A plain text becomes the end of the prompt.
3. Repetition. The request is sent again, if it is likely to be answered in the same words.
"""

import asyncio
import json

import orjson
from msgspec import Struct

from ...dialects.chat import DONE
from ...server.buffers import Hold
from ...server.headers import REPLAY
from ...skim import most_values
from .continuation import CHAT, COMPLETIONS, Ask, continuation
from .seam import Seam, SentParts
from .shapes import MALFORMED, Answer, CannotResume, Json, check_request
from .splice import Splice
from .token_runs import held_back, split
from .transcript import Transcript, data_of

_REPLAYED = (CHAT, "/v1/responses", "/v1/messages")
MAX_BODY_BYTES = 32 * 2**20
# A replay needs no look at the body. For the other ways, it is parsed on the event loop.
_MAX_PARSED_BYTES = 8 * 2**20
_MAX_VALUES = 2**18
_MESSAGE_STOP = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'


class Delivery(Struct, frozen=True, gc=False):
    """What a replica is sent, and what joins its answer to the one that the client has."""

    path: str
    body: list[bytes]
    headers: bytes = b""
    splice: Splice | Seam | None = None


class Resumption:
    """Made for every stream, and reads nothing until one breaks. Its methods raise CannotResume."""

    _sent: SentParts
    _answer: Answer
    _request: Json | None = None  # empty if it cannot be read
    _splice: Splice | Seam | None = None  # of the last attempt
    _writes_read = 0
    _refusal = _why_no_continuation = ""
    _can_overlap = _can_repeat = True

    def __init__(self, path: str, body: list[bytes], is_on: bool, hold: Hold) -> None:
        self._path, self._body = path, body
        if not is_on:
            self._refusal = "gateway.resume is off"
        elif path not in (*_REPLAYED, COMPLETIONS):
            self._refusal = "only chats, completions, responses and messages can"
        elif sum(map(len, body)) > MAX_BODY_BYTES:
            self._refusal = "the request is too large"
        self.transcript = None if self._refusal else Transcript(hold)

    @property
    def has_events(self) -> bool:
        """Comments, with which servers keep a connection open, do not count."""
        return bool(self._writes_read and self._sent.head is not None)

    @property
    def needs_tokenizer(self) -> bool:
        return self.has_events and not (self._has_notes or self._is_repeatable)

    @property
    def _has_notes(self) -> bool:
        return bool(self.transcript and b"\n" in self.transcript.notes)

    @property
    def _is_greedy(self) -> bool:
        return (self._request or {}).get("temperature") == 0

    @property
    def _is_repeatable(self) -> bool:
        has_seed = (self._request or {}).get("seed") is not None
        return self._can_repeat and (self._is_greedy or has_seed or not self._sent.texts)

    def from_start(self, seam: Seam | None) -> Delivery:
        """The client's own request. What an earlier engine noted does not fit its answer."""
        if self.transcript:
            self.transcript.notes.clear()
        wants_notes = self.transcript and self._path in _REPLAYED
        return Delivery(self._path, self._body, _replay_header(0) if wants_notes else b"", seam)

    async def read(self, writes: int) -> None:
        """Catches up with what the client has had, and with how the last attempt went."""
        if not ((transcript := self.transcript) and self._body):
            raise CannotResume(self._refusal or "it was not kept")
        if not transcript.is_whole:
            raise CannotResume("it is too long")
        if self._request is None:
            self._read_request()
        if writes != self._writes_read:
            await self._read_events(transcript, writes)
        if self._splice and self._splice.has_diverged:
            if isinstance(self._splice, Splice):
                self._can_overlap = False
            elif self._splice.is_replay:
                transcript.notes.clear()
            else:
                self._can_repeat = False
            self._splice = None
        if self._refusal:
            raise CannotResume(self._refusal)
        why = self._why_no_continuation or self._answer.not_plain
        if why and not (self._has_notes or self._is_repeatable or self.ending() is not None):
            raise CannotResume(self._explained(why))

    def _explained(self, why_no_continuation: str) -> str:
        if not self._can_repeat:
            return "another replica wrote a different answer"
        return f"{why_no_continuation}, and its tokens could not be replayed"

    def _read_request(self) -> None:
        self._request, body = {}, b"".join(self._body)
        try:
            if len(body) > _MAX_PARSED_BYTES or most_values(body) > _MAX_VALUES:
                raise CannotResume("the request is too large")
            self._request = dict(json.loads(body))
            if self._path not in (CHAT, COMPLETIONS):
                raise CannotResume("it is a sampled answer")
            check_request(self._request, self._path == CHAT)
        except CannotResume as why:
            self._why_no_continuation = str(why)
        except MALFORMED:
            self._why_no_continuation = "the request has an unknown shape"

    async def _read_events(self, transcript: Transcript, writes: int) -> None:
        sent, answer, refusal = SentParts(), Answer(), ""
        try:
            for piece in transcript.pieces():
                for data in data_of(piece):
                    if data == b"[DONE]":
                        answer.is_done = True
                        continue
                    sent.read(event := orjson.loads(data))
                    if "choices" in event:
                        answer.read(event)
                await asyncio.sleep(0)  # all of a replica's streams break at once
        except CannotResume as why:
            refusal = str(why)
        except MALFORMED:
            refusal = "its events have an unknown shape"
        if writes > self._writes_read:
            self._sent, self._answer = sent, answer
            self._refusal, self._writes_read = refusal, writes

    def ending(self) -> bytes | None:
        """What the client still lacks, if that needs no replica."""
        answer, request = self._answer, self._request
        if answer.is_done:
            return b""
        if any(slot[0] == "message_delta" for slot in self._sent.values):
            return _MESSAGE_STOP
        if not (answer.finish_reason and request) or _has_several_choices(request):
            return None
        options = request.get("stream_options")
        wants_usage = isinstance(options, dict) and options.get("include_usage")
        return DONE if answer.has_usage or not wants_usage else None

    async def next_request(self, ask: Ask) -> Delivery | bytes:
        """What to send, or the stream's last events if nothing is left to write."""
        step: Delivery | bytes
        if self.transcript and (notes := self.transcript.whole_notes()):
            seam = Seam(self._sent, is_replay=True)
            step = Delivery(self._path, [notes, *self._body], _replay_header(len(notes)), seam)
        else:
            try:
                step = await self._continued(ask)
            except CannotResume as why:
                if not self._is_repeatable:
                    raise CannotResume(self._explained(str(why))) from None
                step = self.from_start(Seam(self._sent))
        self._splice = step.splice if isinstance(step, Delivery) else None
        return step

    async def _continued(self, ask: Ask) -> Delivery | bytes:
        request, answer, is_chat = self._request or {}, self._answer, self._path == CHAT
        if why := self._why_no_continuation or answer.not_plain:
            raise CannotResume(why)
        pieces, is_stop_text = list(answer.pieces), isinstance(answer.stop_reason, str)
        if is_stop_text and not request.get("include_stop_str_in_output"):
            pieces[-1] += str(answer.stop_reason)  # it was generated, and counts
        try:
            # Only a greedy engine would write the same text again.
            is_exact = self._is_greedy and not answer.finish_reason
            runs, overlap = split(pieces, held_back(request), is_exact and self._can_overlap)
            plan = await continuation(request, is_chat, runs, overlap, is_exact, ask)
            splice = Splice(request, is_chat, answer, plan)
        except MALFORMED:
            raise CannotResume("the other replica does not tokenize as vLLM does") from None
        if answer.finish_reason and not plan.prompt_tokens:
            raise CannotResume("the other replica cannot count its tokens")
        if answer.finish_reason == "length":
            return splice.ending("length", plan.tokens_left or 0)
        if answer.finish_reason:  # a token that ends an answer has no text, and counts
            return splice.ending(answer.finish_reason, not is_stop_text)
        if plan.tokens_left is not None and plan.tokens_left <= 0:
            return splice.ending("length")
        return Delivery(plan.path, [json.dumps(plan.request).encode()], splice=splice)


def _replay_header(length_of_notes: int) -> bytes:
    return b"%b: %d\r\n" % (REPLAY, length_of_notes)


def _has_several_choices(request: Json) -> bool:
    prompt = request.get("prompt")
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return is_batch or request.get("n") not in (None, 1)
