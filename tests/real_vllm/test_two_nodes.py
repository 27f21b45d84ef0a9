"""One real engine over two hosts gives the greedy text of a single process."""

import functools
import json
import os
import signal

import pytest

from tests.support.models import CHAT_MODEL, GPT2, downloaded
from tests.support.processes import http, is_running
from tests.support.waiting import thorough

pytestmark = pytest.mark.vllm
# SmolLM2's nine heads do not divide by two.
CASES = [
    (GPT2, 2, 1, "undisturbed"),
    thorough(GPT2, 2, 1, "rank 1 killed"),
    thorough(CHAT_MODEL, 1, 2, "undisturbed"),
    thorough(GPT2, 2, 2, "undisturbed"),
]
REQUEST = {"model": "m", "prompt": "The capital of France is", "max_tokens": 24, "temperature": 0}


@pytest.fixture(scope="module")
def single_process(launch_once):
    @functools.cache
    def text_of(source):
        served = launch_once.serve(downloaded(source)).ready(400)
        answer = http(f"{served.url}/v1/completions", REQUEST | {"model": source})[2]
        served.close()
        return json.loads(answer)["choices"][0]["text"]

    return text_of


@pytest.mark.parametrize(("source", "tensor", "pipeline", "fate"), CASES)
def test_both_nodes_serve_the_same_text(cluster, single_process, source, tensor, pipeline, fate):
    expected = single_process(source)
    for _ in range(2):
        cluster.add(
            cpus=tensor * pipeline // 2, env={"VLLM_HOST_IP": "x", "VLLM_PORT": "tcp://x:1"}
        )
    model = {
        "name": "m",
        "source": source,
        "tensor_parallel": tensor,
        "pipeline_parallel": pipeline,
    }
    served = cluster.serve(model)
    served.wait(
        lambda: any(r["state"] == "ready" or r["last_failure"] for r in served.replicas()), 450
    )
    [replica] = served.replicas()
    assert not replica["last_failure"]
    assert [part["node"] for part in replica["parts"]] == [host.address for host in cluster.hosts]

    def assert_both_serve():
        cluster.until_ready()
        for host in cluster.hosts:
            answer = json.loads(cluster.http(host, "/v1/completions", REQUEST)[2])
            assert answer["choices"][0]["text"] == expected

    assert_both_serve()
    if fate == "rank 1 killed":
        os.kill(replica["parts"][1]["pid"], signal.SIGKILL)
        [again] = served.wait(lambda: served.replicas(state="ready", restarts=1), 450)
        assert "rank 1" in again["last_failure"]
        assert not any(is_running(part["pid"]) for part in replica["parts"])
        assert_both_serve()
    assert served.ask("down").returncode == 0 and not cluster.warmgates_processes()
