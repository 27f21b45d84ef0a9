"""The request that makes another replica write the rest of an answer.

A chat template may trim or rewrite an unfinished message, and a tokenizer may add a space. So a
prompt is used only once the engine has shown that it reads as the first prompt plus the answer.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable

from msgspec import Struct

from .shapes import CannotResume, Json, only_prompt

Ask = Callable[[str, Json], Awaitable[Json]]  # posts to the replica that is to go on

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_COMPLETIONS_DEFAULT_TOKENS = 16
_TEMPLATE_FIELDS = ("model", "messages", "tools", "chat_template_kwargs")
_CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *("logprobs", "store", "metadata", "response_format"),
)
_LONGEST_WORD = 32
_LAST_WORD = re.compile(r"\s*\S*\s*\Z")


class Continuation(Struct, frozen=True):
    path: str
    request: Json
    prompt_tokens: int  # of the client's own prompt
    answer_tokens: int  # of the answer so far, as far as it is in the new prompt
    tokens_left: int | None
    overlap: str  # what the client has, and the engine is to write again


def last_word(text: str) -> str:
    """An engine holds back characters that could begin a `stop`, so text may end within a token."""
    found = _LAST_WORD.search(text[-_LONGEST_WORD:])
    return found[0] if found else ""


def token_limit(request: Json, is_chat: bool) -> int | None:
    usual = None if is_chat else _COMPLETIONS_DEFAULT_TOKENS
    limit = request.get("max_completion_tokens") or request.get("max_tokens", usual)
    return None if limit is None else int(limit)


async def continuation(
    request: Json, is_chat: bool, text: str, overlap: str, ask: Ask
) -> Continuation:
    kept, model = text.removesuffix(overlap), {"model": request.get("model")}

    async def tokens(fields: Json) -> list[int]:
        return list((await ask("/tokenize", model | fields))["tokens"])

    async def reading(ids: list[int]) -> str:
        return str((await ask("/detokenize", model | {"tokens": ids}))["prompt"])

    if is_chat:
        template = {name: request[name] for name in _TEMPLATE_FIELDS if name in request}
        prompt = await tokens(template)
    else:
        given = only_prompt(request)
        prompt = await tokens({"prompt": given}) if isinstance(given, str) else given
    own = await tokens({"prompt": kept, "add_special_tokens": False}) if kept else []
    ways: list[tuple[str, Json, list[int]]] = []
    if not kept:
        ways.append((CHAT if is_chat else COMPLETIONS, request, prompt))
    elif is_chat:
        going_on = {
            "messages": [*request["messages"], {"role": "assistant", "content": kept}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        }
        with contextlib.suppress(CannotResume):  # a template may refuse an unfinished message
            ways.append((CHAT, request | going_on, await tokens(template | going_on)))
    if not request.get("tools"):  # only the chat route would see a tool call in what follows
        plain = {name: value for name, value in request.items() if name not in _CHAT_ONLY}
        ways.append((COMPLETIONS, plain | {"prompt": prompt + own}, prompt + own))
    if not is_chat and isinstance(given, str):
        joined = {"prompt": given + kept}
        ways.append((COMPLETIONS, request | joined, await tokens(joined)))
    wanted = await reading(prompt) + kept
    for path, fields, ids in ways:
        if await reading(ids) == wanted:
            used, limit = max(0, len(ids) - len(prompt)), token_limit(request, is_chat)
            left = None if limit is None else limit - used
            return Continuation(
                path, _limited(fields, used, left), len(prompt), used, left, overlap
            )
    raise CannotResume("the model's chat template or tokenizer would change its text")


def _limited(request: Json, used: int, left: int | None) -> Json:
    limited = {name: value for name, value in request.items() if name != "max_completion_tokens"}
    limited["max_tokens"] = left
    if request.get("min_tokens"):
        limited["min_tokens"] = max(0, int(request["min_tokens"]) - used)
    return limited
