"""A cluster of the last release moves to this one under load, by the steps in docs/upgrading.md."""

import contextlib
import json
import subprocess
import sys
import sysconfig
import threading

import pytest

from bench.family import command_of, is_running
from tests.support.gpu_node import program
from tests.support.installed import ROOT, copy_of_source, run, wheel
from tests.support.processes import http, warmgate
from tests.support.ray_cluster import RayCluster
from tests.support.tenants import entry
from tests.support.traffic import traffic
from tests.support.waiting import require_program, thorough, wait_for

pytestmark = pytest.mark.slow
LAST_RELEASE, KEY = "03bcf18", "sk-of-the-last-release"
MODEL = {"name": "m", "source": "m", "engine": "sim", "replicas": 3, "gpu": 0}


def environment(folder):
    """It has our libraries, and no warmgate."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    program(folder / "bin/ray", f'exec {folder}/bin/python -P -m ray.scripts.scripts "$@"')
    return folder / "bin"


def install(bin, wheel):
    run(sys.executable, "-m", "pip", "--python", bin / "python", "install", "--no-deps", wheel)


def is_ready(host):
    return http(f"http://{host.address}:8000/readyz", seconds=5)[0] == 200


@contextlib.contextmanager
def balanced(cluster, load):
    """As a load balancer: new requests go to ready gateways that have not been taken out."""
    taken_out, ending = set(), threading.Event()

    def check():
        while not ending.wait(0.1):
            hosts = [host for host in cluster.hosts if host not in taken_out and is_ready(host)]
            load.urls = [f"http://{host.address}:8000" for host in hosts] or load.urls

    with cluster.head.entered():
        (thread := threading.Thread(target=check)).start()
    try:
        yield taken_out
    finally:
        ending.set()
        thread.join()


@pytest.mark.parametrize("goes_back", [False, thorough(True)])
def test_no_request_and_no_stored_data_is_lost(network, launch, goes_back):
    require_program("git")
    if subprocess.run(["git", "cat-file", "-e", LAST_RELEASE], cwd=ROOT).returncode:
        pytest.skip("needs a clone with the last release in its history")
    folder = launch.folder
    old = wheel(f"git+file://{ROOT}@{LAST_RELEASE}", folder / "old")
    new = wheel(copy_of_source(folder), folder / "new")
    (keys := folder / "keys").write_text(f"sk-another, {KEY}\n", encoding="utf-16")
    secrets, cluster = {"WARMGATE_API_KEYS_FILE": str(keys)}, RayCluster(launch, network)
    programs = {}
    for number in range(2):
        install(bin := environment(folder / f"env-{number}"), old)
        cluster.bin = bin
        programs[cluster.add()] = bin
    (head, worker), cluster.bin = cluster.hosts, programs[cluster.head]
    file = {"store": cluster.add_store(), "responses": {"keep_days": 1}}
    file["tenants"] = [entry("team", limits={"tokens_per_day": 10**9})]
    served = cluster.serve(MODEL, env=secrets, **file).ready()
    served.until_ready(3)
    turns = []

    def add_turn(host):
        body = {"model": "m", "input": f"Turn {len(turns)}.", "max_output_tokens": 3}
        body["previous_response_id"] = turns[-1]["id"] if turns else None
        status, _, answer = cluster.http(host, "/v1/responses", body, key="sk-team")
        assert status == 200, answer
        turns.append(json.loads(answer))

    def counted():
        done = warmgate("usage", "-c", folder / "warmgate.yaml", "--json", prefix=head.prefix)
        return sum(row["requests"] for row in json.loads(done.stdout)["usage"])

    def gateways():
        return {n["address"]: n["gateway_pid"] for n in served.status()["nodes"] if n["ready"]}

    def engines():
        return {replica["parts"][0]["pid"] for replica in served.replicas(state="ready")}

    @contextlib.contextmanager
    def out_of_the_balancer(host, gateway):
        url = f"http://{host.address}:8000"
        taken_out.add(host)
        served.wait(lambda: url not in load.urls and not load.in_flight[url])
        yield
        with head.entered():
            served.wait(lambda: not is_running(gateway) and is_ready(host))
        taken_out.remove(host)
        served.wait(lambda: url in load.urls)

    served.wait(lambda: len(gateways()) == 2)
    with traffic(head, ["m"], cluster.hosts, key=KEY) as load, balanced(cluster, load) as taken_out:
        load.keys.append("sk-team")
        add_turn(head)
        assert served.ask("drain", worker.address).returncode == 0
        old_engines = served.until_ready(3) and engines()
        actors = {p.pid for ray in cluster.rays.values() for p in ray.family() if is_node_actor(p)}
        assert len(actors) == 2
        worker_gateway = gateways()[worker.address]
        with out_of_the_balancer(head, gateways()[head.address]):
            served.process.terminate()
            served.process.wait()
            install(programs[head], new)
            served = cluster.serve(MODEL, env=secrets, **file)
        sent = load.sent.total()
        served.wait(lambda: load.sent.total() > sent + 20)  # through an old and a new gateway
        assert any("is of another release" in text for text in served.status()["warnings"])
        assert engines() == old_engines
        add_turn(head), add_turn(worker)

        with out_of_the_balancer(worker, worker_gateway):
            install(programs[worker], new)
        served.wait(lambda: not any(map(is_running, actors)) and len(gateways()) == 2)
        assert [n["address"] for n in served.status()["nodes"] if n["drained"]] == [worker.address]

        assert served.ask("drain", worker.address, "--undo").returncode == 0
        served.wait(lambda: len(engines() - old_engines) == len(served.replicas()) == 3)
    assert not [text for text in served.status()["warnings"] if "release" in text]
    add_turn(worker)
    for turn in turns:
        stored = cluster.http(head, f"/v1/responses/{turn['id']}", key="sk-team")[2]
        assert json.loads(stored) == turn
    lengths = [turn["usage"]["input_tokens"] for turn in turns]
    assert lengths == sorted(set(lengths))
    wait_for(lambda: counted() == load.sent.total() + len(turns), 20, counted)
    if not goes_back:
        return

    with head.entered():
        assert served.ask("down").returncode == 0
    served.process.wait()
    for bin in programs.values():
        install(bin, old)
    served = cluster.serve(MODEL, env=secrets, **file).ready()
    served.until_ready(3)
    cluster.until_ready()
    for host in cluster.hosts:
        add_turn(host)


def is_node_actor(process):
    return command_of(process).startswith("ray::NodeActor")
