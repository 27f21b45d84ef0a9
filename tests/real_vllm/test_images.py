"""A real model that sees: what it fetches for a client, and what tenants share of its caches."""

import base64
import json
import re

import pytest

from tests.support.gateways import CHAT, chat
from tests.support.media import PNG, MediaServer
from tests.support.models import downloaded
from tests.support.processes import http
from tests.support.tenants import entry

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def served(launch_once):
    options = {"max_model_len": 512, "mm_processor_kwargs": {"do_image_splitting": False}}
    model = {"name": "m", "source": downloaded(MODEL), "engine_args": options}
    tenants = [entry("a"), entry("b")]
    file = launch_once.file(model, tenants=tenants, gateway={"media_hosts": ["localhost"]})
    return launch_once.serve("-c", file).ready(500)


def ask(served, url, name="a", **more):
    body = chat([{"type": "image_url", "image_url": {"url": url}, **more}], max_tokens=1)
    return http(served.url + CHAT, body, f"sk-{name}", 300)[::2]


def test_it_fetches_from_a_listed_host_and_follows_no_redirect_to_another(served):
    with MediaServer() as listed, MediaServer() as inner:
        assert ask(served, listed.url("localhost"))[0] == 200
        for url in (inner.url(), listed.url("localhost", to=inner.url())):
            status, answer = ask(served, url)
            assert status == 400 and "media_hosts" in json.loads(answer)["error"]["message"]
        assert len(listed.seen) == 2 and not inner.seen


@pytest.mark.parametrize("more", [{}, {"uuid": "1"}])
def test_a_tenant_hits_only_its_own_images(served, more):
    def hits_after(name):
        url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
        assert ask(served, url, name, **more)[0] == 200
        page = http(f"{served.replicas()[0]['url']}/metrics", key=served.token)[2]
        return float(re.search(rb"\nvllm:mm_cache_hits_total{.*} (.*)", page)[1])

    first, again, other = map(hits_after, "aab")
    assert (again - first, other - again) == (1, 0)
