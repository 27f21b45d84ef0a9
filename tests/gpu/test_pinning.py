"""Real cards, their driver and real Ray. A small CUDA program stands in for vLLM."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.gpu.test_cards import used_shares
from tests.support.gateways import chat
from tests.support.gpu_node import program
from warmgate.engine.node.machine import nvidia_cards

pytestmark = pytest.mark.gpu


@pytest.fixture
def model(launch):
    script = f'exec "{sys.executable}" "{Path(__file__).with_name("cuda_engine.py")}" "$@"'
    executable = program(launch.folder / "bin/vllm", script)

    def model(name, weights_gib=0.01, **keys):
        (source := launch.folder / name).mkdir()
        (source / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
        with (source / "model.safetensors").open("wb") as weights:
            weights.truncate(int(weights_gib * 2**30))
        own = {"executable": str(executable), "env": {"CARDS_SEEN": str(launch.folder)}}
        return {"name": name, "source": str(source), **own, **keys}

    return model


def cards_seen(launch, replica):
    return (launch.folder / str(replica["parts"][0]["pid"])).read_text().split()


def test_each_engine_sees_only_the_card_that_status_names(launch, model):
    cards, before = {card.number: card.uuid for card in nvidia_cards()}, sum(used_shares())
    served = launch.serve("-c", launch.file(model("m", replicas=len(cards)), model("c", gpu=0)))
    *on_cards, on_cpu = served.ready().until_ready(len(cards) + 1)
    assert served.status()["nodes"][0]["gpus"] == len(cards)
    assert sorted(one["parts"][0]["cards"] for one in on_cards) == sorted([n] for n in cards)
    for replica in on_cards:
        assert cards_seen(launch, replica) == [cards[replica["parts"][0]["cards"][0]]]
    assert cards_seen(launch, on_cpu) == []
    assert served.sdk().chat.completions.create(**chat(max_tokens=2)).usage.completion_tokens
    assert min(used_shares()) > 0.85
    served.close()
    served.wait(lambda: sum(used_shares()) < before + 0.01, 20)


def test_shares_fill_one_card_and_a_killed_one_gets_its_memory_again(launch, model):
    last = nvidia_cards()[-1]
    file = launch.file(model("m", gpu=0.6), model("small", gpu=0.2, replicas=2))
    served = launch.serve("-c", file, env={"CUDA_VISIBLE_DEVICES": last.uuid}).ready()
    replicas = served.until_ready(3)
    assert [cards_seen(launch, one) for one in replicas] == [[last.uuid]] * 3
    assert 0.85 < used_shares()[-1] < 0.99
    os.kill(replicas[0]["parts"][0]["pid"], signal.SIGKILL)
    [again] = served.wait(lambda: served.replicas(model="m", state="ready", restarts=1))
    assert cards_seen(launch, again) == [last.uuid] and used_shares()[-1] > 0.85


def test_weights_larger_than_the_card_are_refused_with_its_size(launch, model):
    gib = min(card.gib for card in nvidia_cards())
    failing = launch.serve("-c", launch.file(model("m", weights_gib=1.5 * gib)))
    assert failing.process.wait(120) == 1
    assert "tensor_parallel" in failing.output and "GiB" in failing.output, failing.output
