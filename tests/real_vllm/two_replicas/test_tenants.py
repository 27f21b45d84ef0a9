"""What vLLM makes of the salt and the priority that a gateway gives it."""

import json

import pytest

from tests.support.models import CHAT_MODEL
from tests.support.processes import http
from tests.support.tenants import entry

pytestmark = pytest.mark.vllm


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


def test_only_its_owner_hits_a_private_prefix(served, launch):
    sharing = [entry("b", private_cache=False, priority="low"), entry("c", private_cache=False)]
    file = launch.file(tenants=[entry("a", priority="high"), *sharing])
    engine = served.replicas(state="ready")[0]["url"]  # an earlier test may have killed the other
    proxy = launch.proxy([engine], "-c", file, env={"WARMGATE_UPSTREAM_KEYS": served.token})
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
        text = f"{path} " + "Nobody else is to know of this. " * 20
        body = {
            "/v1/completions": {"prompt": text, "max_tokens": 1},
            "/v1/responses": {"input": text, "max_output_tokens": 1},
        }.get(path, {"messages": [{"role": "user", "content": text}], "max_tokens": 1})
        hits = []
        for name in "aabc":
            status, _, answer = http(proxy.url + path, body | {"model": CHAT_MODEL}, f"sk-{name}")
            assert status == 200, answer
            hits.append(cached_tokens(json.loads(answer)["usage"]) > 100)
        assert hits == [False, True, False, True], path
