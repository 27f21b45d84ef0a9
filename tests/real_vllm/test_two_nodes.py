"""One real engine over two hosts gives the greedy text that transformers computes by itself."""

import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.models import CHAT_MODEL, GPT2, downloaded, vllm_path
from tests.support.processes import is_running
from tests.support.waiting import thorough

pytestmark = pytest.mark.vllm
# SmolLM2's nine heads do not divide by two.
CASES = [
    thorough(GPT2, 2, 1, "undisturbed"),
    thorough(GPT2, 2, 1, "rank 1 killed"),
    (CHAT_MODEL, 1, 2, "undisturbed"),
    thorough(GPT2, 2, 2, "undisturbed"),
]
REQUEST = {"model": "m", "prompt": "The capital of France is", "max_tokens": 24, "temperature": 0}
GREEDY = f"""
import json, sys, torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
prompt = tokenizer({REQUEST["prompt"]!r}, return_tensors="pt")
[tokens] = model.generate(**prompt, do_sample=False, max_new_tokens={REQUEST["max_tokens"]})
print(json.dumps(tokenizer.decode(tokens[prompt.input_ids.shape[1] :], skip_special_tokens=True)))
"""


@functools.cache
def greedy_text(source):
    python = Path(vllm_path()).resolve().with_name("python")
    command = [python, "-c", GREEDY, downloaded(source)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}))


@pytest.mark.parametrize(("source", "tensor", "pipeline", "fate"), CASES)
def test_both_nodes_serve_the_same_text(cluster, source, tensor, pipeline, fate):
    expected = greedy_text(source)
    # In a new home, each host's vLLM would spend ten seconds on inspecting the model's class.
    cluster.env["VLLM_CACHE_ROOT"] = os.path.expanduser("~/.cache/vllm")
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
