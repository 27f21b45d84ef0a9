"""Reads a request of Anthropic's Messages API as the chat that vLLM makes of it."""

from collections import defaultdict
from typing import Any

from .turns import BILLING_LINE, MAX_ITEMS, Json, Turns, as_list, as_object, function, read_turns


def effort(body: Json) -> Any:
    """A budget for thinking limits the answer, and is no part of the prompt."""
    if as_object(body.get("thinking")).get("type") == "disabled":
        return "none"
    return as_object(body.get("output_config")).get("effort")


def read(turns: Turns, body: Json) -> None:
    # Of a string only the billing line goes, and of a list its whole block.
    system = body.get("system")
    if text := system if type(system) is str else _system_text(turns, system):
        turns.say("system", text)
    tools = [_tool(as_object(tool)) for tool in as_list(body.get("tools"))[:MAX_ITEMS]]
    read_turns(turns, as_list(body.get("messages")), tools, _read_messages)


def _tool(tool: Json) -> list[Any]:
    schema = as_object(tool.get("input_schema"))
    schema = schema if "type" in schema else {**schema, "type": "object"}
    return function(tool, tool.get("name"), schema)


def _read_messages(turns: Turns, messages: list[Any]) -> None:
    for message in map(as_object, turns.each(messages)):
        role, content = message.get("role"), message.get("content")
        if role == "system":
            if text := _system_text(turns, content):
                turns.say(role, text)
        elif type(content) is list:
            _read_blocks(turns, role, content)
        else:
            turns.say(role, content)
        turns.mark()


def _system_text(turns: Turns, content: Any) -> str:
    texts = [as_object(block).get("text", block) for block in turns.each(content)]
    return "".join([one for one in texts if type(one) is str and not one.startswith(BILLING_LINE)])


def _read_blocks(turns: Turns, role: Any, content: list[Any]) -> None:
    """Results of tools come first, and a reply is reasoning, text and calls, in that order."""
    parts, others = [], defaultdict(list)
    for block in turns.each(content):
        kind = as_object(block).get("type")
        if kind in ("tool_result", "thinking", "redacted_thinking", "tool_use", "tool_reference"):
            others[kind].append(block)
        elif kind != "text" or block.get("text"):
            parts.append(_image(block) if kind == "image" else block)
    if others:
        for result in others["tool_result"]:
            _read_result(turns, result.get("content"))
        thoughts = [block.get("thinking") for block in others["thinking"]]
        turns.reason("".join([one for one in thoughts if type(one) is str]))
    if parts:
        turns.say(role, parts)
    for call in others.get("tool_use", ()):
        turns.call(call.get("name"), call.get("input"))


def _read_result(turns: Turns, content: Any) -> None:
    if type(content) is not list:
        return turns.say("tool", content)
    rest, images = [], []
    for block in turns.each(content):
        if as_object(block).get("type") == "image":
            images.append(_image(block))
        else:
            rest.append(block)
    turns.say("tool", rest)
    if images:
        turns.say("user", images)
    return None


def _image(block: Json) -> Json:
    source = as_object(block.get("source"))
    if source.get("type") == "url":
        return {"image_url": source.get("url")}
    return {
        "image_url": f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data')}"
    }
