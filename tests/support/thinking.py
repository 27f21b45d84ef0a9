"""A small real model that reasons, and requests for each kind of answer in each API."""

import asyncio
import json
from pathlib import Path

import anthropic
import huggingface_hub
import openai

from tests.support.models import CHAT_MODEL, downloaded
from tests.support.processes import http

ENGINE_ARGS = {
    "reasoning_parser": "deepseek_r1",
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
# So small a model calls a tool of its own accord only by repeating a call.
CALL = 'Repeat this exactly.\n<tool_call>\n{"name": "save", "arguments": {"city": "Paris"}}'
# To the parser, an answer is reasoning until `</think>` has stood in it or in the prompt.
# As Qwen3's does, the template leaves out the reasoning that came before the user's last message.
_TEMPLATE = """<|im_start|>system
You are a helpful assistant{{ '.' if 'Think' in messages[-1].content else '</think> be brief.' }}\
<|im_end|>
{% set last = namespace(user=0) %}{% for message in messages %}
{%- if message.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning and loop.index > last.user %}{{ message.reasoning }}{% endif %}
{{- (message.content or '').split('[unread]')[-1] }}
{%- for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}\
<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def thinking_model(folder):
    """SmolLM2 with a tokenizer that calls its colon `</think>`. So it reasons up to its first."""
    source = Path(huggingface_hub.hf_hub_download(downloaded(CHAT_MODEL), "config.json")).parent
    folder.mkdir()
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).symlink_to((source / name).resolve())
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    start, end = added[3:5]  # special tokens that chat does not use
    del vocabulary[start["content"]], vocabulary[end["content"]]
    end["id"], vocabulary[":"] = vocabulary[":"], end["id"]
    for token, text in ((start, "<think>"), (end, "</think>")):
        token.update(content=text, special=False)
        vocabulary[text] = token["id"]
    added.sort(key=lambda token: token["id"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    config |= {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def schema_of(*names):
    properties = {name: {"type": "string", "maxLength": 24} for name in names}
    closed = {"required": list(names), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def request(api, prompt, max_tokens, tool=None, schema=None):
    """`tool` is the schema of the arguments of a tool that must be called."""
    body = {"model": "m", "temperature": 0, "stream": True}
    messages = [{"role": "user", "content": prompt}]
    if api == "chat":
        body |= {"messages": messages, "max_tokens": max_tokens}
        body["stream_options"] = {"include_usage": True}
        if tool:
            function = {"name": "save", "parameters": tool, "strict": True}
            body["tools"] = [{"type": "function", "function": function}]
            body["tool_choice"] = {"type": "function", "function": {"name": "save"}}
        if schema:
            named = {"name": "facts", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
    elif api == "responses":
        body |= {"input": messages, "max_output_tokens": max_tokens}
        if tool:
            body["tools"] = [
                {"type": "function", "name": "save", "parameters": tool, "strict": True}
            ]
            body["tool_choice"] = {"type": "function", "name": "save"}
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "facts", "schema": schema}}
    else:
        body |= {"messages": messages, "max_tokens": max_tokens}
        if tool:
            body["tools"] = [{"name": "save", "input_schema": tool, "strict": True}]
            body["tool_choice"] = {"type": "tool", "name": "save"}
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return body


async def assemble(url, api, body, seen=None):
    """The answer as the SDK's own stream helper puts it together.

    `seen` gets the answer's headers, and then each event.
    """
    seen = [] if seen is None else seen

    async def opened(response):
        seen.append(response.headers)

    sdk = anthropic if api == "messages" else openai
    http = sdk.DefaultAsyncHttpxClient(event_hooks={"response": [opened]})
    options = {"api_key": "none", "max_retries": 0, "http_client": http}
    named = {key: body[key] for key in ("model", "messages", "input", "max_tokens") if key in body}
    if api == "messages":
        client = anthropic.AsyncAnthropic(base_url=url, **options)
        route, final = client.messages, "get_final_message"
    else:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        route, final = client.responses, "get_final_response"
        if api == "chat":
            route, final = client.chat.completions, "get_final_completion"
    async with client, route.stream(**named, extra_body=body) as stream:
        async for event in stream:
            seen.append(event)
        if seen[-1].type == "response.incomplete":  # The SDK's helper takes only a completed one.
            return seen[-1].response.model_dump(warnings=False)
        try:
            answer = await getattr(stream, final)()
        except openai.LengthFinishReasonError as error:
            answer = error.completion
    return answer.model_dump(warnings=False)


def without_names(value):
    """Without what differs between any two answers: ids, times, and how much was cached."""
    if isinstance(value, list):
        return [without_names(one) for one in value]
    if not isinstance(value, dict):
        return value
    if "cache_read_input_tokens" in value:  # Messages counts only the rest as input
        prompt = [count or 0 for name, count in value.items() if name.endswith("input_tokens")]
        return {"input_tokens": sum(prompt), "output_tokens": value["output_tokens"]}
    names = {"id", "item_id", "call_id", "signature", "created", "created_at"}
    names |= {"prompt_tokens_details", "input_tokens_details"}
    return {key: without_names(one) for key, one in value.items() if key not in names}


def _said(api, answer):
    """The text, the reasoning, the calls' arguments, and the number of tokens."""
    if api == "chat":
        message = answer["choices"][0]["message"]
        calls = [
            json.loads(one["function"]["arguments"]) for one in message.get("tool_calls") or ()
        ]
        found = message["content"], message.get("reasoning"), calls
        return *(one or None for one in found), answer["usage"]["completion_tokens"]
    items = answer["output" if api == "responses" else "content"]
    parts = [part for item in items for part in item.get("content") or [item]]

    def joined(*kinds):
        texts = (one.get("text") or one.get("thinking") for one in parts if one["type"] in kinds)
        return "".join(filter(None, texts)) or None

    calls = [json.loads(one["arguments"]) for one in parts if one["type"] == "function_call"]
    calls += [one["input"] for one in parts if one["type"] == "tool_use"]
    found = joined("text", "output_text"), joined("thinking", "reasoning_text"), calls or None
    return *found, answer["usage"]["output_tokens"]


async def streamed_and_whole(url, api, body):
    whole = {key: value for key, value in body.items() if not key.startswith("stream")}
    streamed, (status, _, answer) = await asyncio.gather(
        assemble(url, api, body), asyncio.to_thread(http, url + PATHS[api], whole, "none", 300)
    )
    assert status == 200, answer
    return _said(api, streamed), _said(api, json.loads(answer))
