"""Where the ranks of a data-parallel group go, and what each is told."""

import pytest

from warmgate.engine.config.engine_args import parse_flags
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.models.facts import GIB, Inspection, ModelFacts
from warmgate.engine.decisions.placing.cluster import Node, NodeState
from warmgate.engine.decisions.plan import make_plan
from warmgate.engine.node.preview import planned_commands

EXPERTS = ModelFacts(layers=8, has_experts=True)


def plan(gpus, facts=EXPERTS, node_cpus=64, **keys):
    nodes = [NodeState.empty(Node("abcd"[i], node_cpus, n, 80)) for i, n in enumerate(gpus)]
    found = {"m": Inspection(facts)}
    return make_plan([ModelSpec("a/b", "m", **keys)], found, nodes, planned_commands, is_live=False)


@pytest.mark.parametrize(
    ("gpus", "keys", "nodes"),
    [
        ([8, 8], {"data_parallel": 4}, ["aaaa"]),
        ([8, 8], {"data_parallel": 4, "replicas": 2}, ["aaaa", "bbbb"]),
        ([8, 8, 8], {"data_parallel": 12}, ["aaaaaabbbbbb"]),
        ([8, 4], {"data_parallel": 12}, ["aaaaaaaabbbb"]),
        ([8, 8], {"data_parallel": 4, "tensor_parallel": 4}, ["aabb"]),
        ([6, 6, 4], {"data_parallel": 3, "tensor_parallel": 4}, ["abc"]),
        ([8, 8, 8, 8], {"data_parallel": 2, "tensor_parallel": 16}, ["abcd"]),
        ([8, 8], {"data_parallel": 4, "cpus": 32}, ["aabb"]),
        ([0, 0], {"data_parallel": 2}, ["aa"]),
        ([0, 0], {"data_parallel": 2, "cpus": 1}, ["ab"]),
        ([0], {"data_parallel": 2, "cpus": 1}, ["aa"]),
    ],
)
def test_where_the_ranks_go(gpus, keys, nodes):
    found = plan(gpus, **keys)
    assert ["".join(part.node for part in one.parts) for one in found.replicas] == nodes
    cards = [(p.node, card) for one in found.replicas for p in one.parts for card in p.cards]
    assert len(cards) == len(set(cards))


def test_a_group_that_does_not_fit_is_left_out_whole():
    found = plan([8, 7], data_parallel=16)
    assert not found.replicas and "needs 16 GPUs" in found.problems[0]
    assert "add a node with 1 GPU" in found.problems[0]


def test_a_rank_that_spans_nodes_has_one_server():
    [replica] = plan([8] * 4, data_parallel=2, tensor_parallel=16).replicas
    given = [parse_flags(part.command[3:]) for part in replica.parts]
    roles = [(o["data_parallel_rank"], o["node_rank"], "port" in o, "headless" in o) for o in given]
    assert roles == [(f"{n // 2}", f"{n}", n % 2 == 0, n % 2 == 1) for n in range(4)]
    assert given[0]["master_port"] != given[0]["data_parallel_rpc_port"]


def test_experts_are_spread_over_all_ranks_and_a_dense_model_is_copied():
    size = {"layers": 8, "file_bytes": 400 * GIB, "quantized": True}
    assert plan([8], ModelFacts(**size, has_experts=True), data_parallel=8).fits
    assert not plan([8], ModelFacts(**size), data_parallel=8).fits
    dense = plan([8], ModelFacts(layers=8), data_parallel=4, tensor_parallel=2)
    assert len(dense.replicas) == 4 and "4 independent replicas" in dense.notes[0]
    assert "--data-parallel-size" not in dense.replicas[0].parts[0].command


@pytest.mark.parametrize(
    ("keys", "fits"),
    [
        ({"adapters": {"a": "/a"}}, False),
        ({"adapter_folder": "/a"}, False),
        ({"engine_args": {"lora_modules": ["a=/a", "b=/b"]}}, False),
        ({"engine_args": {"lora_modules": ["a=/a", "b=/b"], "max_loras": 2}}, True),
    ],
)
def test_ranks_that_share_experts_take_no_adapters_that_come_and_go(keys, fits):
    found = plan([8], data_parallel=2, **keys)
    assert found.fits == fits and ("share experts" in "".join(found.problems)) != fits
    assert plan([8], ModelFacts(layers=8), data_parallel=2, **keys).fits
