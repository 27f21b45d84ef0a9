"""The request that makes another replica write the rest of an answer.

A chat template may trim or rewrite an unfinished message, and a tokenizer may add a space. So a
prompt is used only once the engine has shown that it reads as the first prompt plus the answer.
"""

import contextlib
from collections.abc import Awaitable, Callable

from msgspec import Struct

from .shapes import CannotResume, Json, only_prompt
from .token_runs import tokens_of

Ask = Callable[[str, Json], Awaitable[Json]]  # posts to the replica that is to go on

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_COMPLETIONS_DEFAULT_TOKENS = 16
_TEMPLATE_FIELDS = ("model", "messages", "tools", "chat_template_kwargs")
_CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *("logprobs", "store", "metadata", "response_format"),
)


class Continuation(Struct, frozen=True):
    path: str
    request: Json
    prompt_tokens: int  # of the client's own prompt; 0 if unknown
    answer_tokens: int  # of the answer so far, as far as it is in the new prompt
    tokens_left: int | None
    overlap: str  # what the client has, and the engine is to write again


def token_limit(request: Json, is_chat: bool) -> int | None:
    usual = None if is_chat else _COMPLETIONS_DEFAULT_TOKENS
    limit = request.get("max_completion_tokens") or request.get("max_tokens") or usual
    return None if limit is None else int(limit)


async def continuation(
    request: Json, is_chat: bool, runs: list[str], overlap: str, is_exact: bool, ask: Ask
) -> Continuation:
    """`runs`: the answer so far, cut only between tokens, without the `overlap` at its end.

    `is_exact`: only one answer is right, so the engine must be given the very tokens that it wrote.
    """
    kept, model = "".join(runs), {"model": request.get("model")}

    longest = 0

    async def tokens(fields: Json) -> list[int]:
        nonlocal longest
        answer = await ask("/tokenize", model | fields)
        longest = answer.get("max_model_len") or 0
        return list(answer["tokens"])

    async def plain_tokens(text: str) -> list[int]:
        return await tokens({"prompt": text, "add_special_tokens": False})

    async def reading(ids: list[int]) -> str:
        return str((await ask("/detokenize", model | {"tokens": ids}))["prompt"])

    template = {name: request[name] for name in _TEMPLATE_FIELDS if name in request}
    try:
        if is_chat:
            prompt = await tokens(template)
        else:
            given = only_prompt(request)
            prompt = await tokens({"prompt": given}) if isinstance(given, str) else given
    except CannotResume:
        if kept:
            raise
        prompt = []  # the same request is sent again, so the engine's own count will do
    if not kept:
        path = CHAT if is_chat else COMPLETIONS
        return Continuation(path, request, len(prompt), 0, token_limit(request, is_chat), overlap)
    wanted = await reading(prompt) + kept
    ids = prompt + await tokens_of(runs, plain_tokens)
    is_right = await reading(ids) == wanted
    if is_exact and not (is_right and len(ids) == len(prompt) + len(runs)):
        raise CannotResume("its events do not show each token")
    if not is_right:
        ids = prompt + await plain_tokens(kept)
        is_right = await reading(ids) == wanted
    way = None
    if is_right and not request.get("tools"):  # only the chat route would see a tool call come
        plain = {name: value for name, value in request.items() if name not in _CHAT_ONLY}
        way = COMPLETIONS, plain | {"prompt": ids}
    if is_chat:
        going_on = {
            "messages": [*request["messages"], {"role": "assistant", "content": kept}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        }
        with contextlib.suppress(CannotResume):  # a template may refuse an unfinished message
            rendered = await tokens(template | going_on)
            if (rendered == ids or not (way or is_exact)) and await reading(rendered) == wanted:
                way, ids = (CHAT, request | going_on), ids if is_right else rendered
    if way is None:
        raise CannotResume("the model's chat template or tokenizer would change its text")
    used, limit = max(0, len(ids) - len(prompt)), token_limit(request, is_chat)
    left = None if limit is None else limit - used
    if left is None and way[0] == COMPLETIONS:  # there, no limit would mean 16
        left = longest - len(ids)
    return Continuation(way[0], _limited(way[1], used, left), len(prompt), used, left, overlap)


def _limited(request: Json, used: int, left: int | None) -> Json:
    limited = {name: value for name, value in request.items() if name != "max_completion_tokens"}
    limited["max_tokens"] = left
    if request.get("min_tokens"):
        limited["min_tokens"] = max(0, int(request["min_tokens"]) - used)
    return limited
