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

import openai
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
DEVICE_TOKENS = 2900
STRANGER = """
import sys, zmq
dealer = zmq.Context().socket(zmq.DEALER)
events = dealer.get_monitor_socket()
dealer.connect(sys.argv[1])
from zmq.utils.monitor import recv_monitor_message
while not (name := zmq.Event(recv_monitor_message(events)["event"]).name).startswith("HANDSHAKE"):
    pass
print(name, flush=True)
import os; os._exit(0)
"""


@pytest.fixture(scope="module")
def served(launch_once):
    options = {"max_model_len": 1400, "kv_cache_memory_bytes": 2**27}
    options["worker_extension_cls"] = "cpu_host_cache.Extension"
    env = {
        "PYTHONPATH": str(Path(__file__).parents[1] / "support/cpu_host_cache"),
        "UCX_TLS": "tcp",
    }
    model = {"name": "m", "source": downloaded(CHAT_MODEL), "replicas": 2, "host_cache": "512MiB"}
    file = launch_once.file(
        model | {"engine_args": options, "env": env}, gateway={"access_log": "access.log"}
    )
    served = launch_once.serve("-c", file, env={"HF_HUB_OFFLINE": "1"}).ready(450)
    served.until_ready(2, 450)
    served.log = launch_once.folder / "access.log"
    return served


def story(seed):
    words = random.Random(seed).choices("mountain harbour evening village traveller".split(), k=520)
    return " ".join(words) + "\nName a river."


def tokens_from(served, source):
    pages = (http(f"{one['url']}/metrics", key=served.token)[2] for one in served.replicas())
    pattern = rb'cached_by_source_total\{.*source="%b"\} (\d+)' % source.encode()
    return sum(int(count) for page in pages for count in re.findall(pattern, page))


async def logged(served, count):
    """The log's last line, once it has more than so many."""
    lines = await until(lambda: served.log.read_text().splitlines()[count:])
    return json.loads(lines[-1])


@contextlib.asynccontextmanager
async def a_stream_runs(served):
    """Yields the replica that answers it, which a long prefill should now keep off."""
    async with served.sdk(kind=openai.AsyncOpenAI) as sdk:
        body = chat(max_tokens=1300, stream=True, extra_body={"ignore_eos": True})
        async with await sdk.chat.completions.create(**body) as stream:
            await anext(stream)
            yield stream.response.headers["x-warmgate-replica"]


async def alone(served, text):
    """At one engine, with nothing from any cache."""
    url = served.replicas(state="ready")[0]["url"]
    return await three_apis.ask(url, "chat", text, key=served.token, cache_salt="alone")


async def test_a_conversation_stays_warm_beyond_the_devices_cache(served):
    first = await three_apis.ask(served.url, "chat", story("first"), stream=True)
    url = served.replicas(id=(await logged(served, 0))["replica"])[0]["url"]
    for number in range(DEVICE_TOKENS // first.prompt_tokens + 1):
        await three_apis.ask(url, "chat", story(number), tokens=1, key=served.token)
    again = await three_apis.ask(served.url, "chat", story("first"), stream=True)
    assert again.text == first.text and again.cached_tokens > first.prompt_tokens - 64
    assert tokens_from(served, "host") > first.prompt_tokens - 128


@pytest.mark.parametrize(
    ("api", "stream"),
    [("chat", True), ("responses", True), ("messages", True), ("messages", False)],
)
async def test_one_prefills_and_the_other_answers(served, api, stream):
    expected = await alone(served, text := story(f"{api} {stream}"))
    pulled = tokens_from(served, "p2p")
    async with a_stream_runs(served) as decoder:
        lines = len(served.log.read_text().splitlines())
        answer = await three_apis.ask(served.url, api, text, stream=stream)
        line = await logged(served, lines)
    assert (answer.text, answer.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert line["replica"] == decoder and line["prefilled_at"] not in (None, decoder)
    assert answer.cached_tokens == line["cached_tokens"] <= 32
    assert tokens_from(served, "p2p") - pulled > answer.prompt_tokens - 96


def test_a_stranger_gets_no_handshake_at_a_cache_port(served):
    words = psutil.Process(served.replicas()[0]["parts"][0]["pid"]).cmdline()
    config = json.loads(words[words.index("--kv-transfer-config") + 1])
    [tier] = config["kv_connector_extra_config"]["secondary_tiers"]
    python = Path(vllm_path()).with_name("python")
    command = [python, "-c", STRANGER, f"tcp://{tier['host']}:{tier['port']}"]
    assert subprocess.check_output(command, timeout=60).startswith(b"HANDSHAKE_FAILED")


@pytest.mark.parametrize("victim", ["decoder", "prefiller"])
async def test_the_death_of_either_costs_no_request(served, victim):
    await asyncio.to_thread(served.until_ready, 2, 450)
    await three_apis.ask(served.url, "chat", story(f"before {victim}"), stream=True)
    url, text = served.replicas()[0]["url"], story(victim)
    expected = await three_apis.ask(url, "chat", text, tokens=40, key=served.token, cache_salt="a")
    async with a_stream_runs(served) as decoder, served.sdk(kind=openai.AsyncOpenAI) as sdk:
        [doomed] = [r for r in served.replicas() if (r["id"] == decoder) == (victim == "decoder")]
        body = chat(text, max_tokens=40, temperature=0, stream=True)
        asking, pieces = asyncio.ensure_future(sdk.chat.completions.create(**body)), []
        if victim == "prefiller":
            in_flight = (
                b'warmgate_requests_in_flight{model="m",replica="%b"} 1' % doomed["id"].encode()
            )
            await until(lambda: in_flight in http(f"{served.url}/metrics")[2])
            os.kill(doomed["parts"][0]["pid"], signal.SIGKILL)
        async for piece in await asking:
            pieces.append(piece.choices[0].delta.content or "")
            if victim == "decoder" and len(pieces) == 3:
                os.kill(doomed["parts"][0]["pid"], signal.SIGKILL)
    assert "".join(pieces) == expected.text
    await asyncio.to_thread(
        served.wait, lambda: served.replicas(id=doomed["id"])[0]["last_failure"]
    )
