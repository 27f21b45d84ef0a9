"""Which requests, and which half-finished answers, can be carried on from their text alone.

Every field here is tried on real vLLM, in two_replicas/test_resume.py. An unknown one may change
what the engine writes in a way that a second engine could not continue.
"""

from typing import Any

Json = dict[str, Any]
MALFORMED = (ValueError, KeyError, TypeError, IndexError, AttributeError)

_ANY_VALUE = frozenset(
    """model stream stream_options max_tokens min_tokens temperature top_p top_k min_p seed stop
    stop_token_ids include_stop_str_in_output ignore_eos repetition_penalty logit_bias
    user metadata cache_salt priority""".split()
)
_CHAT = frozenset(
    "messages max_completion_tokens chat_template_kwargs tools parallel_tool_calls".split()
)
_ONLY: dict[str, tuple[object, ...]] = {
    "n": (1,),
    # These count the answer's tokens, and would forget those that have become part of the prompt.
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "echo": (False,),
    "store": (False, True),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}


class CannotResume(Exception):
    """Its text completes "It cannot go on elsewhere, because ..."."""


def check_request(request: Json, is_chat: bool) -> None:
    for name, value in request.items():
        is_known = name in _ANY_VALUE or (name in _CHAT if is_chat else name == "prompt")
        is_off = value is None or (is_chat and name == "logprobs" and value is False)
        if not (is_known or is_off or value in _ONLY.get(name, ())):
            raise CannotResume(f"the request sets `{name[:40]}`")
    if request.get("seed") is not None and request.get("temperature") != 0:
        raise CannotResume("the numbers of its `seed` would begin anew")
    if is_chat:
        for message in request["messages"]:
            parts = message.get("content")
            if isinstance(parts, list) and any(part.get("type") != "text" for part in parts):
                raise CannotResume("the request holds more than text")
    else:
        only_prompt(request)


def only_prompt(request: Json) -> str | list[int]:
    prompt = request["prompt"]
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise CannotResume("the request holds several prompts")
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else list(prompt)


class Answer:
    """What a stream of chat or completions has said so far, as a plain text."""

    def __init__(self) -> None:
        self.head: Json = {}  # the fields that all its events share
        self.finish_reason: str | None = None
        self.has_usage = self.is_done = False
        self.stop_reason: object = None  # the `stop` that ended it, if one did
        self.pieces: list[str] = []
        self.not_plain = ""  # why it is more than a text, if it is

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def read(self, event: Json) -> None:
        self.head = self.head or {
            name: event[name] for name in ("id", "object", "created", "model") if name in event
        }
        self.has_usage = not event["choices"] and bool(event.get("usage"))
        for choice in event["choices"]:
            delta = choice.get("delta") or {}
            for name in delta.keys() - {"role", "content"}:
                if delta[name]:
                    self.not_plain = f"the answer holds `{name[:40]}`"
            if choice.get("index"):
                self.not_plain = "the answer has several choices"
            self.pieces.append(delta.get("content") or choice.get("text") or "")
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self.stop_reason = choice.get("stop_reason")
