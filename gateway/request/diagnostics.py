"""The cause of a miss in the SDKs' own fields, against an answer that the client names."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from ...routing.cache.prompt import Outline
from ...routing.misses import Change, Part, first_change, reusable_tokens
from ...routing.protocol.peer_messages import Turn
from ..dialects.chat import Json, Tokens
from ..errors import Refusal
from ..stream.addition import Addition

_ASKED_IN = {
    "/v1/responses": ("prompt_cache_options", "comparison_response_id"),
    "/v1/messages": ("diagnostics", "previous_message_id"),
}
_OPENAI = {
    Part.MODEL: "model_changed",
    Part.EFFORT: "reasoning_effort_changed",
    Part.TOOLS: "tools_changed",
}
_ANTHROPIC = {
    Part.MODEL: "model_changed",
    Part.SYSTEM: "system_changed",
    Part.TOOLS: "tools_changed",
    Part.MESSAGES: "messages_changed",
}
_BYTES_PER_TOKEN = 4

DIAGNOSED = tuple(_ASKED_IN)


class Asked(Struct, frozen=True):
    earlier: Turn | None
    is_sure: bool  # Every gateway has said whether it knows that answer.


def answer_to_compare(path: str, fields: Mapping[str, Any]) -> str | None:
    outer, inner = _ASKED_IN[path]
    options = fields.get(outer) or {}
    if not isinstance(options, dict) or not isinstance(id := options.get(inner), str | None):
        message = f"`{outer}` must be an object, and its `{inner}` a string."
        raise Refusal(400, "invalid_type", message, param=outer)
    return id


class Diagnosis(Struct, frozen=True):
    asked: Asked
    outline: Outline
    turn: Turn

    def addition(self, path: str) -> Addition:
        if path == "/v1/messages":
            return Addition("diagnostics", self._for_anthropic, ("message_start",), "message")
        last_events = "response.completed", "response.incomplete"
        return Addition("prompt_cache_diagnostics", self._for_openai, last_events, "response")

    def _for_openai(self, tokens: Tokens | None) -> Json:
        if not (earlier := self.asked.earlier):
            return {
                "type": "comparison_response_not_found" if self.asked.is_sure else "unavailable"
            }
        change = first_change(self.outline, self.turn, earlier)
        reusable, missed = self._sizes(earlier, change, tokens)
        if not change:
            # The API has no reason for a prefix that has left the cache, and that is no hit.
            is_lost = tokens and 2 * tokens.cached < reusable
            return {"type": "unavailable" if is_lost else "cache_hit"}
        return {
            "type": "cache_miss",
            "reason": _OPENAI.get(change.part, "input_changed"),
            "cache_missed_tokens": missed,
            "comparison_reusable_tokens": reusable,
        }

    def _for_anthropic(self, tokens: Tokens | None) -> Json | None:
        reason: Json = {"type": "unavailable"}
        if not (earlier := self.asked.earlier):
            reason = {"type": "previous_message_not_found"} if self.asked.is_sure else reason
        elif not (change := first_change(self.outline, self.turn, earlier)):
            return None
        elif change.part in _ANTHROPIC:
            _, missed = self._sizes(earlier, change, tokens)
            reason = {"type": _ANTHROPIC[change.part], "cache_missed_input_tokens": missed}
        return {"cache_miss_reason": reason}

    def _sizes(
        self, earlier: Turn, change: Change | None, tokens: Tokens | None
    ) -> tuple[int, int]:
        """The tokens that could have been reused, and those of them that the change has cost."""
        size = max(self.turn.size, 1)
        prompt = tokens.prompt if tokens and tokens.prompt else size / _BYTES_PER_TOKEN
        reusable = reusable_tokens(self.turn, earlier, prompt)
        kept = max(
            prompt * change.same_bytes / size if change else 0, tokens.cached if tokens else 0
        )
        return round(reusable), max(0, round(reusable - kept))
