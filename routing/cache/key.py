"""Reads from a request everything that the engine's cache depends on, in the engine's order.

Judging a request is the engine's job: any JSON at all gives a key here, never an error.
"""

from array import array
from enum import Enum, auto
from typing import Any

from . import messages, responses
from .prompt import Prompt, PromptBuilder
from .turns import (
    MAX_ITEMS,
    MEDIA_BYTES,
    Json,
    Turns,
    as_list,
    as_object,
    canonical,
    function,
    read_turns,
    utf8,
)

# Plain text has no message ends to cut at, so smaller blocks must find where two prompts part.
PLAIN_TEXT_BLOCKS = 128, 512  # the smallest, the largest

_PLAIN_FIELDS = ("prompt", "input", "query", "queries", "text_1", "documents", "text_2", "texts")
# The options that change a prompt's tokens, or what the engine hashes with them.
_MESSAGES_SETTINGS = frozenset({"cache_salt", "chat_template_kwargs"})
_RESPONSES_SETTINGS = _MESSAGES_SETTINGS | {"mm_processor_kwargs"}
_SETTINGS = _RESPONSES_SETTINGS | {
    "chat_template",
    "reasoning_effort",
    "add_special_tokens",
    "truncate_prompt_tokens",
}


class Api(Enum):
    CHAT = auto()  # and every other route in OpenAI's older style
    RESPONSES = auto()
    MESSAGES = auto()


_CHAT = Api.CHAT  # an enum's attributes are slow


def read_prompt(body: Json, seed: int, api: Api = _CHAT) -> Prompt:
    turns = Turns(seed)
    if api is _CHAT:
        if not _SETTINGS.isdisjoint(body):
            _mix_settings(turns, body, _SETTINGS, body.get("reasoning_effort"))
        _read_older_style(turns, body)
    elif api is Api.RESPONSES:
        _mix_settings(turns, body, _RESPONSES_SETTINGS, responses.effort(body))
        responses.read(turns, body)
    else:
        _mix_settings(turns, body, _MESSAGES_SETTINGS, messages.effort(body))
        messages.read(turns, body)
    return turns.build(turns.outline())


def read_unparsed(body: bytes, seed: int) -> Prompt:
    """For a body of too many values to parse."""
    prompt = PromptBuilder(seed)
    prompt.add_opaque(body, len(body))
    return prompt.build()


def _mix_settings(turns: Turns, body: Json, names: frozenset[str], effort: Any) -> None:
    given = {name: body.get(name) for name in names if name != "reasoning_effort"}
    if given.get("add_special_tokens") is ("messages" not in body):  # as by default
        del given["add_special_tokens"]
    others = {name: value for name, value in given.items() if value not in (None, {})}
    turns.set_options(effort, others)


def _read_older_style(turns: Turns, body: Json) -> None:
    if type(chat := body.get("messages")) is list:
        if documents := body.get("documents"):
            turns.add(canonical(documents))
        tools = body.get("tools")
        tools = [_tool(as_object(tool)) for tool in as_list(tools)[:MAX_ITEMS]] if tools else []
        return read_turns(turns, chat, tools, _read_messages)
    for name in _PLAIN_FIELDS:
        if (value := body.get(name)) is not None:
            _add_plain(turns, value)
    if embeddings := body.get("prompt_embeds"):
        turns.add_opaque(canonical(embeddings), MEDIA_BYTES)
    return None


def _tool(tool: Json) -> list[Any]:
    inner = as_object(tool.get("function"))
    return function(inner, inner.get("name"), inner.get("parameters"))


def _read_messages(turns: Turns, chat: list[Any]) -> None:
    for message in turns.each(chat):
        if type(message) is list:  # a batch of conversations
            _read_messages(turns, message)
        elif type(message) is not dict:
            turns.say(None, message)
        elif (role := message.get("role")) != "assistant":
            turns.say(role, message.get("content"))
        elif len(message) == 2 and (content := message.get("content")):
            turns.say(role, content)
        else:
            _read_reply(turns, message)
        turns.mark()


def _read_reply(turns: Turns, message: Json) -> None:
    turns.reason(message.get("reasoning") or message.get("reasoning_content"))
    if content := message.get("content"):
        turns.say("assistant", content)
    for call in turns.each(message.get("tool_calls")):
        called = as_object(as_object(call).get("function"))
        turns.call(called.get("name"), called.get("arguments"))


def _add_plain(turns: Turns, value: Any) -> None:
    """Text, token ids, or a batch of either. A batch is one key, so it goes to one replica."""
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
    for item in turns.each(value) if is_batch else [value]:
        if isinstance(item, dict):
            turns.add_parts(item.get("content", item))
        else:
            turns.add(_plain_bytes(item), *PLAIN_TEXT_BLOCKS)


def _plain_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return utf8(item)
    try:
        return array("I", item).tobytes()
    except (TypeError, OverflowError):
        return canonical(item)
