"""A tiny random mixture of experts, with a data-parallel rank on each of two hosts."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.models import CHAT_MODEL, downloaded, vllm_path
from tests.support.processes import is_running
from tests.support.ray_cluster import TOKEN

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]
REQUEST = {"model": "m", "prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}
MAKE_MODEL = f"""
import json, sys, torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained({CHAT_MODEL!r})
config = transformers.Qwen3MoeConfig(
    vocab_size=len(tokenizer), hidden_size=128, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=2, head_dim=64, moe_intermediate_size=64, num_experts=4,
    num_experts_per_tok=2, max_position_embeddings=2048, initializer_range=0.2,
)
torch.manual_seed(0)
model = transformers.Qwen3MoeForCausalLM(config).eval()
model.save_pretrained(sys.argv[1]), tokenizer.save_pretrained(sys.argv[1])
prompt = tokenizer({REQUEST["prompt"]!r}, return_tensors="pt")
[tokens] = model.generate(**prompt, do_sample=False, max_new_tokens={REQUEST["max_tokens"]})
print(json.dumps(tokens[prompt.input_ids.shape[1] :].tolist()))
"""


@pytest.mark.parametrize("groups", [1, 2])
def test_two_ranks_share_the_experts(cluster, launch, groups):
    downloaded(CHAT_MODEL)
    python, source = Path(vllm_path()).resolve().with_name("python"), launch.folder / "experts"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    expected = json.loads(subprocess.check_output([python, "-c", MAKE_MODEL, source], env=offline))
    cluster.env["VLLM_CACHE_ROOT"] = os.path.expanduser("~/.cache/vllm")
    head, _ = cluster.add(cpus=groups), cluster.add(cpus=groups)
    model = {"name": "m", "source": str(source), "data_parallel": 2, "replicas": groups, "cpus": 1}
    options = {"enable_expert_parallel": True, "worker_extension_cls": "cpu_experts.Extension"}
    shim = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/cpu_experts")}
    served = cluster.serve(model | {"engine_args": options, "env": shim})
    served.wait(
        lambda: (
            len(served.replicas(state="ready")) == groups
            or any(replica["last_failure"] for replica in served.replicas())
        ),
        450,
    )
    first, *_ = replicas = served.replicas()
    assert [replica["last_failure"] for replica in replicas] == [""] * groups
    assert [part["node"] for part in first["parts"]] == [host.address for host in cluster.hosts]
    cluster.until_ready()

    def tokens(host=head, port=8000, key=None):
        body = REQUEST | {"return_token_ids": True}
        status, _, answer = cluster.http(host, "/v1/completions", body, port, key=key)
        return json.loads(answer)["choices"][0]["token_ids"] if status == 200 else answer

    for host, part in zip(cluster.hosts, first["parts"], strict=True):
        assert tokens(host, int(part["url"].rpartition(":")[2]), TOKEN) == expected

    def ranks_of_a_chat(number):
        messages, ranks = [], set()
        for turn in range(3):
            messages.append({"role": "user", "content": f"Chat {number}, turn {turn}. " * 40})
            body = {"model": "m", "messages": messages, "max_tokens": 2}
            host = cluster.hosts[turn % 2]
            _, headers, answer = cluster.http(host, "/v1/chat/completions", body)
            messages.append({"role": "assistant", "content": "Yes."})
            ranks.add(headers["x-warmgate-replica"])
            assert not turn or json.loads(answer)["usage"]["prompt_tokens_details"]["cached_tokens"]
        return ranks

    chats = list(map(ranks_of_a_chat, range(6)))
    assert all(len(ranks) == 1 for ranks in chats) and len(set.union(*chats)) > 1
    if groups == 1:
        return
    has_left = threading.Event()

    def keep_asking():
        answers = []
        while not has_left.is_set():
            answers.append(tokens())
        return answers

    with ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(keep_asking) for _ in range(4)]
        try:
            served.wait(lambda: served.replicas()[0]["figures"]["requests"])
            os.kill(first["parts"][1]["pid"], signal.SIGKILL)
            served.wait(lambda: served.replicas(state="loading", restarts=1))
        finally:
            has_left.set()
        answers = [answer for one in asking for answer in one.result()]
    assert answers and all(answer == expected for answer in answers), answers
    [again] = served.wait(lambda: served.replicas(state="ready", restarts=1), 450)
    assert "rank 1" in again["last_failure"]
    assert not any(is_running(part["pid"]) for part in first["parts"])
    assert tokens(port=int(again["url"].rpartition(":")[2]), key=TOKEN) == expected
