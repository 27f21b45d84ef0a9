"""Two real engines with a host cache, which pull from each other."""

import asyncio
import contextlib
import json
import os
import random
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import official_vllm, three_apis
from tests.support.gateways import chat
from tests.support.models import CHAT_MODEL, downloaded, vllm_path
from tests.support.processes import http
from tests.support.waiting import until

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(official_vllm.TRIED in ("cpu", "0.35.0"), reason="needs vLLM 0.36"),
]
DEVICE_TOKENS = 1450
STRANGER = """
import os, sys, zmq
from zmq.utils.monitor import recv_monitor_message
dealer, name = zmq.Context().socket(zmq.DEALER), ""
events = dealer.get_monitor_socket()
dealer.connect(sys.argv[1])
while not name.startswith(("HAND", "DISC")):
    name = zmq.Event(recv_monitor_message(events)["event"]).name
print(name, flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def served(launch_once):
    options = {"max_model_len": 1400, "kv_cache_memory_bytes": 2**26}
    options["worker_extension_cls"] = "cpu_host_cache.Extension"
    env = {
        "PYTHONPATH": str(Path(__file__).parents[1] / "support/cpu_host_cache"),
        "UCX_TLS": "tcp",
    }
    model = {"name": "m", "source": downloaded(CHAT_MODEL), "replicas": 2, "host_cache": "512MiB"}
    file = launch_once.file(model | {"engine_args": options, "env": env})
    served = launch_once.serve("-c", file, env={"HF_HUB_OFFLINE": "1"}).ready(450)
    served.until_ready(2, 450)
    return served


def story(seed):
    words = random.Random(seed).choices("mountain harbour evening village traveller".split(), k=480)
    return " ".join(words) + "\nName a river."


def tokens_computed(served, replica):
    page = http(f"{replica['url']}/metrics", key=served.token)[2]
    return int(re.search(rb"vllm:prompt_tokens_total\{.*\} (\d+)", page)[1])


def tokens_from(served, source):
    pages = (http(f"{one['url']}/metrics", key=served.token)[2] for one in served.replicas())
    pattern = rb'cached_by_source_total\{.*source="%b"\} (\d+)' % source.encode()
    return sum(int(count) for page in pages for count in re.findall(pattern, page))


def tier_of(replica):
    words = psutil.Process(replica["parts"][0]["pid"]).cmdline()
    config = json.loads(words[words.index("--kv-transfer-config") + 1])
    return config["kv_connector_extra_config"]["secondary_tiers"][0]


@contextlib.asynccontextmanager
async def under_load(rig, served):
    """A gateway, its decoder, and the other replica.

    It is told of streams and long prompts, since real ones would cost these engines minutes.
    """
    pair = sorted(await asyncio.to_thread(served.until_ready, 2, 450), key=lambda one: one["url"])
    gateway = await rig.gateway(
        *(one["url"] for one in pair),
        upstream_keys=[served.token] * 2,
        cache_ports=[tier_of(one)["port"] for one in pair],
    )
    [shared] = gateway.inner.catalog.shared_caches.values()
    shared.prefill_load.at = lambda now: 0.7
    await until(lambda: all(one.reading.host_tokens for one in shared.serving), 60)
    shared.serving[0].streams += 8
    assert shared.serving[0].url == pair[0]["url"]
    yield gateway, *pair


async def alone(served, text, tokens):
    """At one engine, with nothing from any cache."""
    url, terms = served.replicas(state="ready")[0]["url"], {"key": served.token, "cache_salt": "a"}
    return await three_apis.ask(url, "chat", text, tokens=tokens, **terms)


async def test_a_conversation_stays_warm_beyond_the_devices_cache(served):
    first = await three_apis.ask(served.url, "chat", story("first"), tokens=2, stream=True)
    [url] = [r["url"] for r in served.replicas() if tokens_computed(served, r) > 600]
    for number in range(DEVICE_TOKENS // first.prompt_tokens + 1):
        await three_apis.ask(url, "chat", story(number), tokens=1, key=served.token)
    again = await three_apis.ask(served.url, "chat", story("first"), tokens=2, stream=True)
    assert again.text == first.text and again.cached_tokens > first.prompt_tokens - 64
    assert tokens_from(served, "host") > first.prompt_tokens - 128


@pytest.mark.parametrize(
    ("api", "stream"), [("chat", True), ("responses", True), ("messages", False)]
)
async def test_one_prefills_and_the_other_answers(rig, served, api, stream):
    expected = await alone(served, text := story(api), 5)
    pulled = tokens_from(served, "p2p")
    async with under_load(rig, served) as (gateway, decoder, _):
        answer = await three_apis.ask(gateway.url, api, text, tokens=5, stream=stream)
        await until(lambda: not gateway.load)
        assert await gateway.metric("handovers_total") == 1
        assert await gateway.metric("requests_total", replica=decoder["url"][7:], outcome="ok") == 1
    assert (answer.text, answer.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert answer.cached_tokens <= 32
    assert tokens_from(served, "p2p") - pulled > answer.prompt_tokens - 96


def test_a_stranger_gets_no_handshake_at_a_cache_port(served):
    tier, python = tier_of(served.replicas()[0]), Path(vllm_path()).with_name("python")
    command = [python, "-c", STRANGER, f"tcp://{tier['host']}:{tier['port']}"]
    assert subprocess.check_output(command, timeout=60).startswith((b"HANDSHAKE_FAILED", b"DISCON"))


@pytest.mark.parametrize("victim", ["decoder", "prefiller"])
async def test_the_death_of_either_costs_no_request(rig, served, victim):
    expected, pieces = await alone(served, text := story(victim), 8), []
    async with under_load(rig, served) as (gateway, decoder, prefiller), gateway.sdk() as sdk:
        doomed = decoder if victim == "decoder" else prefiller
        body = chat(text, max_tokens=8, temperature=0, stream=True)
        asking = asyncio.ensure_future(sdk.chat.completions.create(**body))
        if victim == "prefiller":
            await until(lambda: gateway.inner.catalog.endpoints[doomed["url"]].running)
            os.kill(doomed["parts"][0]["pid"], signal.SIGKILL)
        async for piece in (stream := await asking):
            pieces.append(piece.choices[0].delta.content or "")
            if victim == "decoder" and len(pieces) == 3:
                answering = stream.response.headers["x-warmgate-replica"]
                doomed = decoder if answering in decoder["url"] else prefiller
                os.kill(doomed["parts"][0]["pid"], signal.SIGKILL)
        assert "".join(pieces) == expected.text and await gateway.metric("retries_total")
    await asyncio.to_thread(
        served.wait, lambda: served.replicas(id=doomed["id"])[0]["last_failure"]
    )
