"""One question in chat, Responses or Messages, through the real SDKs."""

from dataclasses import dataclass

import anthropic
import openai

NAMES = ("chat", "responses", "messages")


@dataclass
class Answer:
    text: str
    prompt_tokens: int
    cached_tokens: int


async def ask(url, api, text, *, stream=False, tokens=8, model="m", key="none", **extra):
    messages = [{"role": "user", "content": text}]
    common = {"model": model, "extra_body": {"temperature": 0} | extra}
    if api == "messages":
        async with anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as sdk:
            asked = common | {"messages": messages, "max_tokens": tokens}
            if stream:
                async with sdk.messages.stream(**asked) as events:
                    message = await events.get_final_message()
            else:
                message = await sdk.messages.create(**asked)
        usage = message.usage
        cached, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        return Answer(message.content[0].text, usage.input_tokens + cached + written, cached)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as sdk:
        if api == "responses":
            asked = common | {"input": messages, "max_output_tokens": tokens, "stream": stream}
            reply = await sdk.responses.create(**asked)
            reply = [event async for event in reply][-1].response if stream else reply
            cached = reply.usage.input_tokens_details.cached_tokens
            return Answer(reply.output_text, reply.usage.input_tokens, cached)
        asked = common | {"messages": messages, "max_tokens": tokens}
        if stream:
            options = {"stream": True, "stream_options": {"include_usage": True}}
            *pieces, reply = [
                one async for one in await sdk.chat.completions.create(**asked, **options)
            ]
            said = "".join(piece.choices[0].delta.content or "" for piece in pieces)
        else:
            reply = await sdk.chat.completions.create(**asked)
            said = reply.choices[0].message.content
        details = reply.usage.prompt_tokens_details
        return Answer(said, reply.usage.prompt_tokens, details.cached_tokens if details else 0)
