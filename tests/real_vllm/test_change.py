"""Rolls, drains, scaling and a lost controller, with real engines under steady requests."""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from tests.support.models import CHAT_MODEL, GPT2, downloaded
from tests.support.processes import http, is_running

pytestmark = [pytest.mark.vllm, pytest.mark.thorough, pytest.mark.timeout(1200)]
PATH = "/v1/completions"
REQUEST = {"model": "m", "prompt": "The capital of France is", "max_tokens": 6, "temperature": 0}
# With two choices it cannot be resumed, so only its own replica can finish it.
BOUND = REQUEST | {"max_tokens": 60, "ignore_eos": True, "stream": True, "n": 2, "temperature": 1}
KILLER = """
import os

async def kill(request, call_next):
    if b"a fatal prompt" in await request.body():
        os.kill(os.getpid(), 9)
    return await call_next(request)
"""


@contextlib.contextmanager
def steady_requests(post, clients=1):
    """Yields the texts as they come. Every request must succeed."""
    texts, ending = [], threading.Event()

    def ask():
        while not ending.wait(0.5):
            status, _, body = post(REQUEST)
            assert status == 200, body
            texts.append(json.loads(body)["choices"][0]["text"])

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            yield texts
        finally:
            ending.set()
    for one in asking:
        one.result()


def state(served):
    return next((model["state"] for model in served.status().get("models", ())), None)


def pid(replica):
    return replica["parts"][0]["pid"]


def test_a_model_wakes_rolls_in_place_survives_a_bad_version_and_sleeps(launch):
    folder = os.path.dirname(
        huggingface_hub.try_to_load_from_cache(downloaded(GPT2), "config.json")
    )
    hub = launch.folder / "hub"
    model = {"name": "m", "source": folder, "replicas": {"min": 0, "max": 1}}
    model |= {"env": {"HF_HUB_CACHE": str(hub), "OMP_NUM_THREADS": "1"}}
    served = launch.serve("-c", launch.file(model)).ready()
    assert state(served) == "asleep" and not served.replicas()

    def post(body):
        return http(served.url + PATH, body, seconds=500)

    def edit(**changes):
        launch.file(model | changes)

    model["cpus"] = served.status()["nodes"][0]["cpus"]  # so that there is no room for a second
    edit()
    served.wait_for_output("The edited file is in force")
    with steady_requests(post) as texts, ThreadPoolExecutor() as pool:
        [first] = served.until_ready(1, 300)
        served.wait(lambda: texts)

        model["source"] = CHAT_MODEL
        edit()
        served.wait(lambda: not served.replicas(id=first["id"], state="ready"), 300)
        assert list(hub.glob("*/snapshots/*/model.safetensors"))
        served.wait(lambda: texts[-1] != texts[0], 300)
        [second] = served.replicas()

        bound = pool.submit(post, BOUND)
        edit(engine_args={"max_model_len": 9000})
        served.wait(lambda: state(served) == "roll stopped", 300)
        assert bound.result()[2].count(b'"finish_reason":"length"') == 2
        assert "max_position_embeddings" in served.ask("status").stdout
        [back] = served.until_ready(1, 300)
    assert len(set(texts)) == 2 and not any(is_running(pid(r)) for r in (first, second))
    assert json.loads(post(REQUEST)[2])["choices"][0]["text"] == texts[-1]

    edit(replicas={"min": 0, "max": 1, "down_seconds": 1})
    served.wait(lambda: state(served) == "asleep" and not is_running(pid(back)))


def test_scaling_a_new_controller_a_drain_a_restart_and_a_fatal_request(cluster, launch):
    (launch.folder / "killer.py").write_text(KILLER)
    cluster.add(), cluster.add()
    model = {
        "name": "m",
        "source": downloaded(GPT2),
        "engine_args": {"middleware": "killer.kill"},
    }
    model |= {"env": {"PYTHONPATH": str(launch.folder), "OMP_NUM_THREADS": "1"}}
    model |= {"replicas": {"min": 1, "max": 2, "target_requests": 1, "down_seconds": 3600}}
    served = cluster.serve(model).ready(300)
    cluster.until_ready()

    def post(body, host=cluster.head):
        return cluster.http(host, PATH, body)

    with steady_requests(post) as texts:
        with ThreadPoolExecutor() as pool:
            burst = list(pool.map(post, [BOUND | {"max_tokens": 200}] * 3))
        assert [status for status, _, _ in burst] == [200] * 3
        before = served.until_ready(2, 300)

        served.process.kill()
        served = cluster.serve(model).ready()
        assert set(map(pid, served.until_ready(2))) == set(map(pid, before))

        assert served.ask("restart", before[0]["id"]).returncode == 0
        assert served.ask("drain", cluster.head.address).returncode == 0
        moved = served.until_ready(2, 300)
        assert {r["parts"][0]["node"] for r in moved} == {cluster.hosts[1].address}
    assert len(set(texts)) == 1

    fatal = REQUEST | {"prompt": "a fatal prompt"}
    assert post(fatal)[0] in (422, 502)
    served.wait(lambda: not any(is_running(pid(replica)) for replica in moved))
    served.wait(lambda: post(REQUEST)[0] == 200, 300)
    assert [post(fatal, host)[0] for host in cluster.hosts] == [422, 422]
    assert post(REQUEST)[0] == 200
