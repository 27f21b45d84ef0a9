"""vLLM's HTTP routes, over the simulated engine."""

import base64
import contextlib
import json
import secrets
import time
from array import array
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ..node.guard.warmgate_guard import REFUSAL, is_allowed
from . import script, text
from .adapters import ADAPTER, NO_ADAPTER, Adapter
from .dialects.answer import Answer
from .dialects.chat import ChatCompletion, Completion
from .dialects.messages import Message
from .dialects.responses import Response
from .engine import Choice, Engine
from .sickness import Sickness
from .text import Json

_DIALECTS: dict[str, type[Answer]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": Message,
}
_DEFAULT_MAX_TOKENS = 16
_DIMENSIONS = 32


def _error(request: web.Request, status: int, message: str) -> web.Response:
    error = {"message": message, "type": "BadRequestError"}
    if request.path.startswith("/v1/messages"):
        return web.json_response({"type": "error", "error": error}, status=status)
    return web.json_response({"error": error | {"param": None, "code": status}}, status=status)


class Routes:
    def __init__(
        self,
        engine: Engine,
        name: str,
        adapters: Sequence[str],
        guarded: bool,
        habits: script.Habits | None = None,
    ) -> None:
        self._engine = engine
        self._name = name
        self._adapters = adapters
        self._guarded = guarded
        self._habits = habits or script.Habits()
        self._started = time.time()

    def app(self) -> web.Application:
        app = web.Application(client_max_size=2**30, middlewares=[self._check])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        for path in _DIALECTS:
            app.router.add_post(path, self._generate)
        app.router.add_post("/v1/messages/count_tokens", self._count_tokens)
        app.router.add_post("/v1/embeddings", self._embed)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        Sickness(self._engine.batcher).add_to(app)
        return app

    @web.middleware
    async def _check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = text.encode(request.headers.get("Authorization", ""))
        if self._guarded and not is_allowed(request.path, authorization):
            return web.Response(status=401, body=REFUSAL, content_type="application/json")
        try:
            return await handler(request)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            return _error(request, 400, f"{type(error).__name__}: {error}")
        except LookupError as error:
            return _error(request, 404, str(error))

    async def _read(self, request: web.Request) -> Json:
        body: Json = json.loads(await request.read())
        body["model"] = body.get("model") or self._name
        if ADAPTER not in request and body["model"] not in (self._name, *self._adapters):
            raise LookupError("The model does not exist.")
        return body

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        model = {"object": "model", "created": int(self._started), "owned_by": "warmgate-sim"}
        base = {"id": self._name, **model, "parent": None, "max_model_len": self._engine.max_length}
        adapters = [{"id": name, **model, "parent": self._name} for name in self._adapters]
        return web.json_response({"object": "list", "data": [base, *adapters]})

    async def _metrics(self, request: web.Request) -> web.Response:
        batcher = self._engine.batcher
        labels = f'engine="0",model_name={json.dumps(self._name, ensure_ascii=False)}'
        figures = {
            "num_requests_running": batcher.running,
            "num_requests_waiting": len(batcher.waiting),
            "kv_cache_usage_perc": batcher.usage,
            "prompt_tokens_total": batcher.prompt_tokens,
            "generation_tokens_total": batcher.generated_tokens,
            "prefix_cache_queries_total": batcher.prompt_tokens,
            "prefix_cache_hits_total": batcher.cached_tokens,
        }
        lines = [f"process_start_time_seconds {self._started}"]
        for name, value in figures.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# TYPE vllm:{name} {kind}", f"vllm:{name}{{{labels}}} {float(value)}"]
        first = "vllm:time_to_first_token_seconds"
        lines += [
            f"# TYPE {first} summary",
            f"{first}_count{{{labels}}} {float(self._engine.first_tokens)}",
            f"{first}_sum{{{labels}}} {self._engine.first_token_seconds}",
        ]
        if tokens := batcher.hardware.host_tokens:
            lines.append(f'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{tokens}"}} 1.0')
        cache = f'block_size="{batcher.hardware.block_tokens}",num_gpu_blocks="{batcher.capacity}"'
        lines += ["# TYPE vllm:cache_config_info gauge", f"vllm:cache_config_info{{{cache}}} 1.0\n"]
        return web.Response(text="\n".join(lines))

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        dialect, body = _DIALECTS[request.path], await self._read(request)
        adapter = request.get(ADAPTER, NO_ADAPTER)
        choices = self._plan(dialect.as_chat(body), adapter, is_chat=dialect is not Completion)
        answer = dialect(body, choices, request.headers.get("x-request-id") or secrets.token_hex(8))
        source = (body.get("kv_transfer_params") or {}).get("remote_kv_source")
        if not body.get("stream"):
            await self._finish(choices, source)
            return web.json_response(answer.whole())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            if opening := answer.opening():
                await response.write(opening)
            async with contextlib.aclosing(self._engine.produce(choices, source)) as produced:
                async for choice, delta in produced:
                    if events := answer.events(choice, delta):
                        await response.write(events)
            await response.write_eof(answer.closing())
        return response

    def _plan(self, chat: Json, adapter: Adapter, is_chat: bool) -> list[Choice]:
        prompts = [text.render_chat(chat)] if is_chat else text.prompts(chat["prompt"])
        intent = self._habits.intent(chat) if is_chat else script.PLAIN
        usual = _DEFAULT_MAX_TOKENS
        if intent.ends:
            usual = max(1, self._engine.max_length - text.count_tokens(prompts[0]))
        elif intent.reasons:
            usual += intent.part_tokens + 2
        elif chat.get("continue_final_message"):  # a message ends at that length, whoever began it
            usual = max(1, usual - len(chat["messages"][-1]["content"]) // text.TOKEN_BYTES)
        limits = chat.get("max_completion_tokens"), chat.get("max_tokens"), usual
        count = next(limit for limit in limits if limit is not None)
        stop = chat.get("stop") or []
        settings = (
            [stop] if isinstance(stop, str) else stop,
            bool(chat.get("include_stop_str_in_output")),
            f"{chat['model']}:{adapter.path}:{chat.get('cache_salt')}",
            intent,
            adapter.weights,
        )
        each = [prompt for prompt in prompts for _ in range(min(chat.get("n") or 1, 128))]
        if not each:
            raise ValueError("n must be at least 1")
        return [self._engine.plan(i, prompt, count, *settings) for i, prompt in enumerate(each)]

    async def _count_tokens(self, request: web.Request) -> web.Response:
        prompt = text.render_chat(Message.as_chat(await self._read(request)))
        return web.json_response({"input_tokens": text.count_tokens(prompt)})

    async def _finish(self, choices: list[Choice], source: Json | None = None) -> None:
        async with contextlib.aclosing(self._engine.produce(choices, source)) as produced:
            async for _ in produced:
                pass

    async def _embed(self, request: web.Request) -> web.Response:
        body = await self._read(request)
        inputs, salt = text.prompts(body["input"]), f"embedding:{body.get('cache_salt')}"
        choices = [self._engine.plan(0, one, 1, (), False, salt) for one in inputs]
        await self._finish(choices)
        rows = []
        for index, one in enumerate(inputs):
            vector: Any = text.embed(one, min(body.get("dimensions") or _DIMENSIONS, 8192))
            if body.get("encoding_format") == "base64":
                vector = base64.b64encode(array("f", vector)).decode()
            rows.append({"index": index, "object": "embedding", "embedding": vector})
        tokens = sum(choice.job.prompt_tokens for choice in choices)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return web.json_response(
            {"object": "list", "model": body["model"], "data": rows, "usage": usage}
        )

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request)
        prompt = text.render_chat(body) if "messages" in body else text.encode(body["prompt"])
        ids = text.to_ids(prompt)
        return web.json_response(
            {"count": len(ids), "max_model_len": self._engine.max_length, "tokens": ids}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request)
        return web.json_response({"prompt": text.from_ids(body["tokens"]).decode(errors="replace")})
