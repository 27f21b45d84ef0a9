"""The chart, the controller and Ray's real scheduler together, in virtual time."""

import os
import subprocess

import pytest

from tests.support.autoscaled import IDLE_SECONDS, POD_SECONDS, Autoscaled
from tests.support.chart import CHART, REQUIRED, Helm, one
from tests.support.controlled import model
from tests.support.fake_ray import FOLDER, LARGE
from tests.support.gpu_node import program
from tests.support.virtual_time import in_virtual_time
from tests.support.waiting import wait_for
from warmgate.engine.control.room.groups import GROUPS_VARIABLE

pytestmark = pytest.mark.slow

VALUES = {"config": {"models": [{"source": "a/b"}]}, "autoscaling": {"enabled": True}}
SLEEPS = {"min": 0, "max": 8, "target_requests": 1, "down_seconds": 10}
UNTIL_FREED = 10 + 20 + IDLE_SECONDS + 15  # scaling down, our actor's end, Ray's timeout
A100, T4 = {"accelerator": "A100", "card_gib": 80}, {"accelerator": "T4", "card_gib": 16}


def group(gpus=1, most=4, least=0, key="nvidia.com/gpu", **keys):
    limits = {"cpu": 8, "memory": "32Gi"} | ({key: gpus} if gpus else {})
    return {"replicas": least, "maxReplicas": most, "resources": {"limits": limits}, **keys}


@pytest.fixture
def start(tmp_path, monkeypatch):
    async def start(workers, *models, truth=None, has_chart=True):
        """Without the chart, the controller knows as little as on a cluster that others made."""
        objects = Helm(tmp_path).render(VALUES, {"workers": workers})
        (tmp_path / "groups").write_text(one(objects, "ConfigMap")["data"]["workers.v1.json"])
        if has_chart:
            monkeypatch.setenv(GROUPS_VARIABLE, str(tmp_path / "groups"))
        world = Autoscaled(objects, truth or {})
        world.write(*models)
        await world.start()
        return world

    return start


with_and_without_chart = pytest.mark.parametrize("has_chart", [True, False])


async def settles_at(world, serving, **launched):
    """And no pod is added later, though any that is idle has been removed by then."""
    await world.until(lambda: len(world.serving()) == serving, 200)
    await world.run_for(UNTIL_FREED + 10)
    assert (len(world.serving()), world.launched) == (serving, launched)


def reasons(world):
    return " ".join(replica.reason for replica in world.replicas(state="waiting"))


@with_and_without_chart
@pytest.mark.parametrize(("wanted", "got"), [(3, 3), (5, 4)])
@in_virtual_time
async def test_it_gets_as_many_pods_as_there_can_be(start, has_chart, wanted, got):
    world = await start({"gpu": group()}, model(gpu=1, replicas=wanted), has_chart=has_chart)
    await settles_at(world, got, gpu=got)
    why = "`maxReplicas` allows no more (gpu has 4)" if has_chart else "at its largest size"
    assert (why in reasons(world)) == (wanted > got)


@with_and_without_chart
@in_virtual_time
async def test_from_zero_to_the_most_and_back_with_requests_held(start, has_chart):
    world = await start({"gpu": group()}, model(gpu=1, replicas=SLEEPS), has_chart=has_chart)
    await world.run_for(20)
    assert not world.launched
    world.load["m"] = 1
    await world.until(lambda: "has been asked for a node" in reasons(world), 3)
    await world.until(world.serving)
    assert all(table.models[0].hold or table.replicas for table in world.tables)
    world.load["m"] = 8
    await settles_at(world, 4, gpu=4)
    world.load["m"] = 0
    await world.until(lambda: not world.pods(), UNTIL_FREED)
    await world.run_for(1)
    assert not world.cluster.requests and (len(world.status().nodes) == 1 or not has_chart)


@with_and_without_chart
@in_virtual_time
async def test_a_model_that_never_fits_holds_up_no_other_and_keeps_no_pod(start, has_chart):
    never = model("never", gpu=1, cpus=100, replicas=SLEEPS)
    world = await start({"gpu": group()}, never, model(gpu=1, replicas=SLEEPS), has_chart=has_chart)
    world.load.update(["never", "m"])
    await settles_at(world, 1, gpu=1)
    why = "no group of workers suits it (gpu: a pod has 1 GPU and 8 CPU)"
    assert (why if has_chart else "adds no node") in world.entry("never").reason
    assert not world.entry("never").hold
    world.load["m"] = 0
    await world.until(lambda: not world.pods(), UNTIL_FREED)


@pytest.mark.parametrize("replicas", [2, 3])
@in_virtual_time
async def test_an_accelerator_that_no_group_states_is_found_by_trying(start, replicas):
    models = model(accelerator="A100"), model("plain")
    world = await start({"gpu": group()}, *models, truth={"gpu": A100})
    await world.until(lambda: len(world.serving()) == 2)
    world.write(models[0] | {"replicas": replicas}, models[1])
    await settles_at(world, replicas + 1, gpu=replicas + 1)


@in_virtual_time
async def test_a_group_that_turns_out_to_have_other_cards_is_tried_once(start):
    world = await start({"gpu": group()}, model(accelerator="A100"), truth={"gpu": T4})
    await world.run_for(POD_SECONDS + 2 * UNTIL_FREED)
    assert world.launched == {"gpu": 1} and not world.pods()
    assert "suits it (gpu: its GPUs are T4, not A100)" in reasons(world)


@with_and_without_chart
@pytest.mark.parametrize(
    "stated",
    [
        {"accelerator": "A100"},
        {"rayStartParams": {"resources": "'{\"accelerator_type:A100\":1}'"}},
        {"rayStartParams": {"resources": '"{\\"accelerator_type:A100\\": 1}"'}},
    ],
)
@in_virtual_time
async def test_an_accelerator_gets_the_group_that_states_it(start, has_chart, stated):
    workers = {"a": group(**stated), "t": group(least=1), "u": group()}
    truth, wanted = {"t": T4, "u": T4}, model(accelerator="A100", replicas=2)
    world = await start(workers, wanted, truth=truth, has_chart=has_chart)
    await settles_at(world, 2, a=2, t=1)


@with_and_without_chart
@in_virtual_time
async def test_shares_that_add_up_but_do_not_pack_get_another_pod(start, has_chart):
    world = await start({"gpu": group(2, least=1)}, model(gpu=0.6, replicas=3), has_chart=has_chart)
    await settles_at(world, 3, gpu=2)


@pytest.mark.parametrize(
    ("workers", "keys"),
    [
        ({"mig": group(key="nvidia.com/mig-3g.40gb")}, {"gpu": 1}),
        ({"cpu": group(0)}, {"gpu": 0}),
        ({"cpu": group(0)}, {}),
        ({"cpu": group(0), "gpu": group()}, {"gpu": 0}),
        ({"gpu": group(), "cpu": group(0)}, {}),
    ],
)
@in_virtual_time
async def test_each_kind_of_model_gets_a_pod_of_the_first_group(start, workers, keys):
    await settles_at(await start(workers, model(**keys)), 1, **{next(iter(workers)): 1})


@pytest.mark.parametrize("where", ["workers.gpu", "head"])
def test_the_chart_refuses_a_group_whose_cpus_the_autoscaler_cannot_know(tmp_path, where):
    bare = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    own = {"workers": {"gpu": group()}, "head": bare}
    values = [REQUIRED, VALUES, own if where == "head" else {"workers": {"gpu": group() | bare}}]
    done = Helm(tmp_path).run("template", "llm", CHART, values=values)
    assert done.returncode and f"Set {where}.resources.requests.cpu" in done.stderr


@in_virtual_time
async def test_a_free_card_that_is_too_small_does_not_count(start):
    workers = {"small": group(least=1), "large": group(2, least=0)}
    world = await start(workers, truth={"small": T4, "large": A100})
    await world.until(world.pods)
    world.write(model(source=LARGE, engine="vllm"))
    await settles_at(world, 1, small=1, large=1)


@in_virtual_time
async def test_on_a_cluster_of_others_useless_nodes_are_not_added_for_ever(start):
    large = model(source=LARGE, engine="vllm", gpu=1)
    world = await start({"small": group(most=9)}, large, truth={"small": T4}, has_chart=False)
    await world.run_for(3 * (POD_SECONDS + 10) + 2 * UNTIL_FREED)
    assert world.launched == {"small": 3} and not world.pods()
    assert "has added 3 nodes that cannot run it" in reasons(world)


@with_and_without_chart
@in_virtual_time
async def test_a_drained_pod_does_not_count_and_is_given_back(start, has_chart):
    world = await start({"gpu": group(2)}, model(gpu=1), has_chart=has_chart)
    [engine] = await world.until(world.serving)
    world.tables.clear()
    world.drain(engine.node)
    await world.until(lambda: not engine.node.alive, 200)
    assert world.fewest_listed() == 1 and world.launched == {"gpu": 2}


@pytest.mark.parametrize("is_there", [True, False])
@in_virtual_time
async def test_from_zero_when_only_workers_mount_the_models_folder(start, is_there):
    truth, wanted = {"gpu": {"has_folder": is_there}}, model(source=FOLDER, engine="vllm")
    world = await start({"gpu": group()}, wanted, truth=truth)
    await world.run_for(POD_SECONDS + 2 * UNTIL_FREED)
    assert world.launched == {"gpu": 1}
    assert len(world.serving()) == world.pods().total() == is_there
    assert is_there or "cannot be loaded" in reasons(world)


@pytest.mark.parametrize("idle", ["a", "ab", "cd"])
@in_virtual_time
async def test_the_idle_pods_are_freed_in_whatever_order_they_were_made(start, idle):
    world = await start({"gpu": group()}, *(model(name, replicas=SLEEPS) for name in "abcd"))
    for name in "abcd":
        world.load[name] = 1
        await world.until(lambda name=name: world.serving(name))
    staying = [engine for engine in world.serving() if engine.launch.spec.name not in idle]
    world.load.subtract(idle)
    await world.run_for(UNTIL_FREED)
    assert world.serving() == staying and world.pods() == {"gpu": len(staying)}


@in_virtual_time
async def test_an_empty_pod_stays_while_its_gateway_has_a_request(start):
    world = await start({"gpu": group()}, model("a", replicas=SLEEPS), model("b"))
    world.load.update("ab")
    [engine] = await world.until(lambda: world.serving("a"))
    world.gateway_at, world.load["a"] = engine.node.name, 0
    await world.run_for(2 * UNTIL_FREED)
    assert engine.node.alive and not engine.is_running
    world.load["b"] = 0
    await world.until(lambda: not engine.node.alive, UNTIL_FREED)


@with_and_without_chart
@pytest.mark.parametrize(("ranks", "replicas", "serving"), [(2, 1, 1), (3, 2, 1), (5, 1, 0)])
@in_virtual_time
async def test_a_replica_on_several_pods_gets_all_or_none(
    start, has_chart, ranks, replicas, serving
):
    wanted = model(gpu=1, pipeline_parallel=ranks, replicas=replicas)
    world = await start({"gpu": group()}, wanted, has_chart=has_chart)
    await settles_at(world, serving, **({"gpu": ranks} if serving else {}))


@with_and_without_chart
@in_virtual_time
async def test_a_replica_on_several_pods_counts_the_one_that_is_there(start, has_chart):
    world = await start({"gpu": group(least=1, most=2)}, has_chart=has_chart)
    await world.until(world.pods)
    world.write(model(gpu=1, pipeline_parallel=2))
    await settles_at(world, 1, gpu=2)


@in_virtual_time
async def test_a_roll_waits_for_a_pod_rather_than_stop_the_old_replica(start):
    world = await start({"gpu": group()}, model())
    await world.until(world.serving)
    await world.run_for(2)
    world.tables.clear()
    world.write(model(version=2))
    await world.until(lambda: world.versions() == [2])
    assert world.fewest_listed() == 1


@in_virtual_time
async def test_no_pod_is_added_where_an_idle_model_can_give_way(start):
    slow = SLEEPS | {"down_seconds": 3600}
    world = await start({"gpu": group()}, model("a", replicas=slow), model("b", replicas=slow))
    world.load["a"] = 1
    await world.until(world.serving)
    world.load["a"] = 0
    await world.run_for(10)
    world.load["b"] = 1
    await settles_at(world, 1, gpu=1)
    assert world.serving("b")


def test_rays_autoscaler_is_started_again_when_it_ends(tmp_path, launch):
    objects = Helm(tmp_path).render(VALUES, {"workers": {"gpu": group()}})
    options = one(objects, "RayCluster")["spec"]["autoscalerOptions"]
    [script] = [variable["value"] for variable in options["env"] if variable["name"] == "BASH_ENV"]
    folder, _, name = script.rpartition("/")
    assert [(m["name"], m["mountPath"]) for m in options["volumeMounts"]] == [("config", folder)]
    (tmp_path / name).write_text(one(objects, "ConfigMap")["data"][name])
    program(tmp_path / "ray", 'echo "started with $*"; exit 1')
    env = {"BASH_ENV": str(tmp_path / name), "PATH": f"{tmp_path}:/usr/bin:/bin"}
    # This is the command that KubeRay gives the container.
    container = launch.start("bash", "-c", "--", "ray kuberay-autoscaler --cluster-name a", env=env)
    wait_for(lambda: container.output.count("started with kuberay-autoscaler --cluster-name a") > 1)
    container.process.terminate()
    container.process.wait(30)


def test_rays_labels_reach_ray_and_not_kuberay_which_refuses_them(tmp_path):
    workers = {"gpu": group(rayStartParams={"labels": "zone=a,rack=b"})}
    objects = Helm(tmp_path).render(VALUES, {"workers": workers})
    [worker] = one(objects, "RayCluster")["spec"]["workerGroupSpecs"]
    ray = worker["template"]["spec"]["containers"][0]
    env = {variable["name"]: variable.get("value", "") for variable in ray["env"]}
    env |= {"KUBERAY_GEN_RAY_START_CMD": "echo ray start", "PATH": os.environ["PATH"]}
    assert "labels" not in worker["rayStartParams"]
    assert subprocess.check_output(ray["args"], env=env) == b"ray start --labels=zone=a,rack=b\n"
