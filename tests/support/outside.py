"""An OIDC issuer and a strict provider of models, on loopback."""

import json
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.dialects import data
from tests.support.upstreams import DONE

PROVIDER_KEY = "sk-of-the-provider"
USAGE = {"prompt_tokens": 1000, "completion_tokens": 7, "total_tokens": 1007}
USAGE["prompt_tokens_details"] = {"cached_tokens": 600}


async def serve(stack, routes):
    (app := web.Application(client_max_size=2**24)).add_routes(routes)
    await (runner := web.AppRunner(app, shutdown_timeout=0)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    stack.push_async_callback(runner.cleanup)
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


class Issuer:
    async def start(self, stack):
        self.keys, self.fetches, self.is_away = (
            {"one": rsa.generate_private_key(65537, 2048)},
            0,
            False,
        )
        about = web.get("/.well-known/openid-configuration", self._about)
        self.url = await serve(stack, [about, web.get("/keys", self._keys)])
        return self

    def rotate(self):
        self.keys = {"two": ec.generate_private_key(ec.SECP256R1())}

    def token(self, key=None, kid=None, algorithm=None, **changes):
        own_id, own = next(iter(self.keys.items()))
        claims = {"iss": self.url, "aud": "warmgate", "sub": "ada", "exp": time.time() + 3600}
        claims = {
            k: v for k, v in (claims | {"groups": ["eng"]} | changes).items() if v is not None
        }
        algorithm = algorithm or _algorithm(own)
        return jwt.encode(
            claims, own if key is None else key or None, algorithm, {"kid": kid or own_id}
        )

    async def _about(self, request):
        self.fetches += 1
        about = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        return web.json_response(about, status=503 if self.is_away else 200)

    async def _keys(self, request):
        keys = [
            jwt.get_algorithm_by_name(_algorithm(key)).to_jwk(key.public_key(), True) | {"kid": id}
            for id, key in self.keys.items()
        ]
        return web.json_response({"keys": keys})


def _algorithm(key):
    return "RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256"


class Provider:
    """It has chat alone, and refuses whatever OpenAI's own API does not know."""

    FIELDS = frozenset("model messages max_tokens stream stream_options temperature".split())
    HEADERS = frozenset("host authorization content-type content-length accept".split())

    async def start(self, stack, base="/v1"):
        self.seen, self.instead = [], None
        self.url = await serve(stack, [web.route("*", "/{path:.*}", self._answer)]) + base
        self._base = base
        return self

    async def _answer(self, request):
        self.seen.append(request.path)
        if request.headers.get("Authorization") != f"Bearer {PROVIDER_KEY}":
            return _error(401, f"Wrong key: {request.headers.get('Authorization')}")
        if self.instead or request.path != f"{self._base}/chat/completions":
            return _error(*self.instead or (404, "No such route"))
        text = await request.read()
        names = [name for name, _ in json.loads(text, object_pairs_hook=list)]
        body = json.loads(text)
        strange = (set(names) - self.FIELDS) | ({n.lower() for n in request.headers} - self.HEADERS)
        if strange or len(names) != len(body) or body["model"] != "theirs":
            return _error(400, f"Unknown: {strange}")
        headers = {
            "Set-Cookie": "a=b",
            "openai-organization": "ours",
            "x-ratelimit-limit-tokens": "9",
        }
        head = {"id": "c", "model": "theirs", "created": 0}
        said = {"role": "assistant", "content": "From afar."}
        if not body.get("stream"):
            choice = {"index": 0, "message": said, "finish_reason": "stop"}
            return web.json_response(head | {"choices": [choice], "usage": USAGE}, headers=headers)
        choice = {"index": 0, "delta": said, "finish_reason": "stop"}
        events = data(head | {"choices": [choice], "usage": None})
        if body.get("stream_options", {}).get("include_usage"):
            events += data(head | {"choices": [], "usage": USAGE})
        return web.Response(body=events + DONE, content_type="text/event-stream", headers=headers)


def _error(status, message, headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)
