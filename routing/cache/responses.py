"""Reads a request of OpenAI's Responses API as the chat that vLLM makes of it."""

from collections.abc import Iterator
from typing import Any

from .turns import MAX_ITEMS, Json, Turns, as_list, as_object, function, read_turns

_UNSEEN = ("id", "call_id", "status")


def effort(body: Json) -> Any:
    return as_object(body.get("reasoning")).get("effort")


def read(turns: Turns, body: Json) -> None:
    if instructions := body.get("instructions"):
        turns.say("system", instructions)
    items = body.get("input")
    if type(items) is not list:
        items = [{"role": "user", "content": items}]
    read_turns(turns, items, list(_tools(turns, body.get("tools"))), _read_items)


def _tools(turns: Turns, tools: Any) -> Iterator[list[Any]]:
    """The model is not shown those that a provider would run, such as a search of the web."""
    for tool in map(as_object, as_list(tools)[:MAX_ITEMS]):
        if tool.get("type") == "namespace":
            for one in map(as_object, turns.each(tool.get("tools"))):
                yield function(one, _full_name(tool.get("name"), one), one.get("parameters"))
        elif tool.get("type") in ("function", "custom"):
            yield function(tool, tool.get("name"), tool.get("parameters"))


def _read_items(turns: Turns, items: list[Any]) -> None:
    for item in turns.each(items):
        if type(item) is not dict:
            item = {"role": "user", "content": item}
        kind, role = item.get("type"), item.get("role")
        if role == "assistant":
            if text := _first_text(item.get("content")):
                turns.say(role, text)
        elif role is not None:
            turns.say(role, item.get("content"))
        elif kind == "reasoning":
            turns.reason(_first_text(item.get("content") or item.get("summary")))
        elif kind == "function_call":
            turns.call(_full_name(item.get("namespace"), item), item.get("arguments"))
        elif kind == "custom_tool_call":
            turns.call(item.get("name"), {"input": item.get("input")})
        elif "output" in item:
            turns.say("tool", item["output"])
        else:
            turns.say("tool", {name: one for name, one in item.items() if name not in _UNSEEN})
        turns.mark()


def _first_text(content: Any) -> Any:
    """vLLM reads no further part of a reply."""
    return as_object(content[0]).get("text") if content and type(content) is list else content


def _full_name(namespace: Any, tool: Json) -> Any:
    return f"{namespace}__{tool.get('name')}" if namespace else tool.get("name")
