"""A route that takes no salt, on a real model that caches prefixes."""

import re

import pytest

from tests.support.processes import http
from tests.support.tenants import entry

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]


def test_a_private_tenant_is_served_and_hits_only_its_own_prefix(launch, chat_model):
    options = {"runner": "pooling", "convert": "embed", "enable_prefix_caching": True}
    model = {"name": "m", "source": chat_model, "engine_args": options | {"max_model_len": 512}}
    served = launch.serve("-c", launch.file(model, tenants=[entry("a"), entry("b")])).ready(500)

    def hits_after(name):
        body = {"model": "m", "texts": ["Nobody else is to know of this. " * 20]}
        status, _, answer = http(f"{served.url}/v2/embed", body, f"sk-{name}")
        assert status == 200, answer
        page = http(f"{served.replicas()[0]['url']}/metrics", key=served.token)[2]
        return float(re.search(rb"\nvllm:prefix_cache_hits_total{.*} (.*)", page)[1])

    first, again, other = map(hits_after, "aab")
    assert first < again == other
