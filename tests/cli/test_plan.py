import json
from pathlib import Path

import pytest

from tests.support.processes import warmgate
from warmgate.engine.config.engine_args import parse_flags

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("name", "cluster", "gpus"),
    [
        ("pipeline-over-two-nodes", "two-small-gpus", [[1, 1]]),
        ("tensor-over-two-nodes", "two-small-gpus", [[1, 1]]),
        ("shared-gpu", "one-a100", [[0.5], [0.1]]),
        ("four-shares-on-two-gpus", "two-gpus", [[0.4], [0.4], [0.6], [0.6]]),
        ("pipeline-on-cpus", "two-cpu-nodes", [[0, 0]]),
    ],
)
def test_each_example_fits_its_cluster(name, cluster, gpus):
    files = ["-c", EXAMPLES / f"{name}.yaml", "--cluster", EXAMPLES / f"clusters/{cluster}.yaml"]
    done = warmgate("plan", *files, "--json", env=OFFLINE)
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["fits"], plan["problems"]) == (0, True, [])
    assert [[part["gpus"] for part in replica["parts"]] for replica in plan["replicas"]] == gpus


def test_a_models_own_config_is_read(launch):
    (launch.folder / "config.json").write_text('{"text_config": {"num_attention_heads": 9}}')
    file = launch.file({"source": str(launch.folder), "tensor_parallel": 2})
    done = warmgate("plan", "-c", file, "--cluster", EXAMPLES / "clusters/two-gpus.yaml")
    assert done.returncode == 1 and "9 attention heads" in done.stdout


def test_a_bad_cluster_file(launch):
    (cluster := launch.folder / "cluster.yaml").write_text("nodes:\n  - {name: a, cpus: 1, gpu: 1}")
    done = warmgate("plan", "-c", EXAMPLES / "shared-gpu.yaml", "--cluster", cluster)
    assert done.returncode == 2 and "cluster.yaml:2:" in done.stderr and "`gpus`" in done.stderr


def test_one_bad_source_spoils_no_other(launch):
    (launch.folder / "config.json").write_text("{}")
    file = launch.file({"source": "org/a--b"}, {"name": "good", "source": str(launch.folder)})
    cluster = EXAMPLES / "clusters/two-gpus.yaml"
    plan = json.loads(
        warmgate("plan", "-c", file, "--cluster", cluster, "--json", env=OFFLINE).stdout
    )
    assert (len(plan["problems"]), plan["notes"], plan["replicas"][0]["model"]) == (1, [], "good")


@pytest.mark.parametrize(
    ("name", "cluster", "text"),
    [
        ("does-not-fit/shares-over-one", "one-a100", "lower `gpu` to 0.9 for chat"),
        ("does-not-fit/three-shares-on-two-gpus", "two-gpus", "cannot span two cards"),
        ("tensor-over-two-nodes", "worker-without-gpu", "worker: reports no GPU"),
    ],
)
def test_the_examples_that_do_not_fit(name, cluster, text):
    files = ["-c", EXAMPLES / f"{name}.yaml", "--cluster", EXAMPLES / f"clusters/{cluster}.yaml"]
    done = warmgate("plan", *files, env=OFFLINE)
    assert done.returncode == 1 and text in done.stdout


@pytest.mark.parametrize(
    ("cluster", "text"),
    [
        ("two-gpus", "code starts when it is asked for. If there is no room then, chat and small"),
        ("one-a100", "small starts when it is asked for, but would find no room"),
    ],
)
def test_it_says_who_gives_way(cluster, text):
    file, nodes = EXAMPLES / "more-models-than-gpus.yaml", EXAMPLES / f"clusters/{cluster}.yaml"
    done = warmgate("plan", "-c", file, "--cluster", nodes, env=OFFLINE)
    assert done.returncode == 0 and text in done.stdout


def planned(*words, env=None):
    cluster = "--cluster", EXAMPLES / "clusters/four-by-eight.yaml", "--json"
    done = warmgate("plan", *words, *cluster, env=OFFLINE | (env or {}))
    assert done.returncode == 0, done.output
    return json.loads(done.stdout)


def test_a_line_and_the_file_that_it_prints_run_alike(launch):
    line = "a/b", "-tp", "4", "-dp", "2", "-ep", "--max-model-len=9", "--swap-space", "1"
    (file := launch.folder / "w.yaml").write_text(warmgate("plan", *line, "--print-file").stdout)
    plan = planned(*line)
    assert "--swap-space" in plan["notes"][0]
    for one in (plan, planned("-c", file)):
        [replica] = one["replicas"]
        given = [parse_flags(part["command"][3:]) for part in replica["parts"]]
        assert [options["data_parallel_rank"] for options in given] == ["0", "1"]
        assert given[0]["max_model_len"] == "9" and "swap_space" not in given[0]
        assert given[0]["port"] != given[1]["port"] and given[0]["tensor_parallel_size"] == "4"


def test_a_command_shows_no_variables_value(launch):
    file = launch.file({"source": "a/b", "engine_args": {"revision": "${SECRET}"}})
    plan = planned("-c", file, env={"SECRET": "hunter2"})
    assert "hunter2" not in str(plan) and "${SECRET}" in plan["replicas"][0]["parts"][0]["command"]


def test_the_command_is_the_one_that_an_engine_gets_with_tenants(launch):
    cluster = EXAMPLES / "clusters/two-gpus.yaml"
    for tenants in ([], [{"name": "a", "keys": []}]):
        file = launch.file({"source": "a/b"}, tenants=tenants)
        shown = warmgate("plan", "-c", file, "--cluster", cluster, env=OFFLINE).stdout
        assert ("--scheduling-policy priority" in shown) == bool(tenants)


def test_the_rust_server_is_refused_with_the_reason(launch):
    file = launch.file({"source": "a/b", "env": {"VLLM_USE_RUST_FRONTEND": "1"}})
    done = warmgate("plan", "-c", file, "--cluster", EXAMPLES / "clusters/two-gpus.yaml")
    assert done.returncode and "cannot run the guard" in done.output
