"""`host_cache`: the file, the plan and the engine's command."""

import json

import pytest

from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.models.facts import Inspection, ModelFacts
from warmgate.engine.decisions.placing.cluster import Node, NodeState
from warmgate.engine.decisions.plan import make_plan
from warmgate.engine.decisions.vllm.versions import version_problem
from warmgate.engine.node.preview import planned_commands


def plan(nodes, gpus, shared=500, **keys):
    spec = ModelSpec("a/b", "m", host_cache="200GiB", **keys)
    states = [
        NodeState.empty(Node(f"n{n}", 8, gpus, shared_memory_gib=shared)) for n in range(nodes)
    ]
    found = {"m": Inspection(ModelFacts(has_experts=True))}
    return make_plan([spec], found, states, planned_commands, is_live=False)


def settings(part):
    config = json.loads(part.command[part.command.index("--kv-transfer-config") + 1])
    assert config["kv_load_failure_policy"] == "recompute"
    return config["kv_connector_extra_config"]


@pytest.mark.parametrize(
    ("text", "size"),
    [("200GiB", 200 * 2**30), ("200 gb", 200 * 10**9), ("1.5Ti", 3 * 2**39), ("512M", 512 * 10**6)],
)
def test_sizes_as_people_write_them(text, size):
    assert ModelSpec("m", host_cache=text).host_cache_bytes == size


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("host_cache: 200", "with its unit"),
        ("host_cache: 1GiB, engine_args: {kv-offloading-size: 9}", "cannot go with `host_cache`"),
        ("host_cache: 1GiB, engine_args: {enable_prefix_caching: false}", "cannot go with"),
    ],
)
def test_what_cannot_work_is_refused_in_the_file(tmp_path, keys, message):
    (file := tmp_path / "f.yaml").write_text(f"models:\n  - {{source: a/b, {keys}}}\n")
    with pytest.raises(FileError, match=f":2: .*{message}"):
        load_config(file)


def test_the_plan_counts_shared_memory():
    assert plan(2, 8, replicas=4).fits
    [problem] = plan(1, 8, replicas=3).problems
    assert "100.0 of 500.0 GiB of /dev/shm free" in problem and "`host_cache` to 166GiB" in problem
    assert "`shared_memory_gib`" in plan(1, 1, None).notes[0]
    assert "too old" in version_problem("0.35.0", ModelSpec("m", host_cache="1GiB"))


def test_an_engine_over_two_nodes_keeps_its_cache_to_itself():
    made = plan(2, 1, tensor_parallel=2)
    assert "spans nodes" in made.notes[0]
    assert not any("secondary_tiers" in settings(part) for part in made.replicas[0].parts)


def test_each_data_parallel_rank_has_its_part_and_a_port_of_its_own():
    parts = plan(1, 2, data_parallel=2).replicas[0].parts
    assert [settings(part)["cpu_bytes_to_use"] for part in parts] == [100 * 2**30] * 2
    ports = [settings(part)["secondary_tiers"][0]["port"] + n for n, part in enumerate(parts)]
    assert ports == [int(part.command[part.command.index("--port") + 1]) + 1 for part in parts]
