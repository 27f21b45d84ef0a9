"""Edits, drains and load on two hosts with one declared GPU each, and the simulated engine."""

import json
import os
import re
import signal
import threading

import pytest

from tests.support.gateways import chat
from tests.support.processes import is_running
from tests.support.ray_cluster import RayCluster, given_to
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions"
SIM = {"source": "m", "engine": "sim"}
BYSTANDER = SIM | {"name": "bystander", "gpu": 0}


class Live:
    """One cluster for all tests. Each has a model of its own, and none may touch the bystander."""

    def __init__(self, cluster, launcher):
        self.cluster, self.launcher, self.head = cluster, launcher, cluster.head
        self.models = [BYSTANDER]
        self.start()

    def start(self):
        self.served = self.cluster.serve(*self.models).ready()
        self.cluster.until_ready()

    def write(self, *models, **sections):
        self.models = [BYSTANDER, *models]
        return self.launcher.file(*self.models, **sections)

    def model(self, name):
        found = [m for m in self.served.status().get("models", ()) if m["name"] == name]
        return found[0] if found else {"state": None}

    def until(self, name, state, count):
        def holds():
            own = self.served.replicas(model=name)
            is_there = [r["state"] for r in own] == ["ready"] * count
            return is_there and self.model(name)["state"] == state

        self.served.wait(holds)
        if count:
            self.served.wait(lambda: self.cluster.http(self.head, CHAT, chat(model=name))[0] == 200)
        return self.served.replicas(model=name)

    def plan(self, *models):
        path = self.launcher.file(BYSTANDER, *models, name="next.yaml")
        changes = json.loads(self.served.ask("plan", "-c", path, "--json").stdout)["changes"]
        return {c["model"]: (c["action"], c["restarts"], c["clients_wait"]) for c in changes}


def pids(replicas):
    return {part["pid"] for replica in replicas for part in replica["parts"]}


@pytest.fixture(scope="module")
def live(network_once, launch_once):
    cluster = RayCluster(launch_once, network_once)
    cluster.add(gpus=1), cluster.add(gpus=1)
    made = Live(cluster, launch_once)
    before = pids(made.until("bystander", "serving", 1))
    yield made
    assert pids(made.served.replicas(model="bystander")) == before
    assert made.served.ask("down").returncode == 0 and not cluster.warmgates_processes()


def test_without_a_spare_gpu_requests_are_held_and_a_bad_version_is_undone(live):
    model = SIM | {"name": "m", "tensor_parallel": 2, "engine_args": {"sim_load_seconds": 1}}
    live.write(model)
    first = live.until("m", "serving", 1)
    second = model | {"env": {"VERSION": "2"}}
    assert live.plan(second) == {"bystander": ("none", 0, False), "m": ("roll", 1, True)}
    with traffic(live.head, ["m"], live.cluster.hosts):
        live.write(second)
        live.served.wait(lambda: not any(map(is_running, pids(first))))
        assert live.cluster.http(live.head, "/readyz")[0] == 200
        [rolled] = live.until("m", "serving", 1)
        assert given_to(rolled["parts"][0])[1]["VERSION"] == "2"
        assert "the old version must stop first" in live.served.output

        live.write(model | {"engine_args": {"block_size": "x"}})
        [back] = live.until("m", "roll stopped", 1)
        assert given_to(back["parts"][0])[1]["VERSION"] == "2"
        assert "invalid int value" in live.served.ask("status").stdout
        # Either rank may fail first, and the other is then stopped before it has said anything.
        reason = live.model("m")["reason"]
        [(discarded, rank)] = re.findall(r"(\S+) did not start. The engine of rank (\d)", reason)
        live.served.wait_for_output(f"{discarded}  stopped")
        assert "usage:" in live.served.ask("logs", discarded, "--rank", rank).stdout

        live.write(second | {"tensor_parallel": 4})
        live.served.wait(lambda: "needs 4 GPUs" in live.model("m")["reason"])
        assert pids(live.until("m", "roll stopped", 1)) == pids([back])


def test_names_and_adapters_change_with_no_restart_and_outlast_one(live):
    def answered_by(name):
        status, headers, _ = live.cluster.http(live.head, CHAT, chat(model=name))
        return status == 200 and headers["x-warmgate-model"]

    model = SIM | {"name": "m", "gpu": 0}
    live.write(model)
    before = pids(live.until("m", "serving", 1))
    (live.launcher.folder / "sql").mkdir()
    named = model | {"aliases": ["gpt"], "adapters": {"sql": "./sql"}}
    assert live.plan(named)["m"] == ("none", 0, False)
    live.write(named, routes=[{"name": "r", "to": "sql", "fallback": ["bystander"]}])
    live.served.wait(lambda: answered_by("sql"))
    assert [answered_by(name) for name in ("gpt", "sql", "r")] == ["m", "sql", "sql"]
    assert pids(live.served.replicas(model="m")) == before
    os.kill(*before, signal.SIGKILL)
    assert answered_by("r") == "bystander"
    live.served.wait(lambda: answered_by("r") == "sql")


@pytest.mark.thorough
def test_an_edit_touches_only_what_it_must(live):
    model = SIM | {"name": "m", "gpu": 0, "replicas": 2}
    path = live.write(model)
    before = live.until("m", "serving", 2)
    more = model | {"replicas": 3, "max_requests": 9, "policy": "round-robin"}
    assert live.plan(more)["m"] == ("scale", 0, False)
    assert live.plan(model | {"cpus": 1})["m"] == ("roll", 2, False)
    path.write_text("models: [{sorce: m}]")
    live.served.process.send_signal(signal.SIGHUP)
    live.served.wait(lambda: "Did you mean `source`" in "".join(live.served.status()["warnings"]))
    live.write(more, routing={"policy": "power-of-two"})
    assert pids(live.until("m", "serving", 3)) > pids(before)
    assert not live.served.status()["warnings"]


def test_a_new_controller_keeps_a_drain_and_finishes_a_roll(live):
    model = SIM | {"name": "m", "gpu": 0, "replicas": 2}
    live.write(model)
    live.until("m", "serving", 2)
    [bystander] = live.served.replicas(model="bystander")
    [other] = [h.address for h in live.cluster.hosts if h.address != bystander["parts"][0]["node"]]
    with traffic(live.head, ["m"], live.cluster.hosts):
        assert "Did you mean" in live.served.ask("drain", other + "0").stderr
        assert live.served.ask("drain", other).returncode == 0
        old = pids(live.until("m", "serving", 2))
        live.write(model | {"engine_args": {"sim_load_seconds": 3}})
        [new] = live.served.wait(lambda: pids(live.served.replicas(state="loading")) - {None})
        live.served.process.kill()
        live.start()
        live.served.wait(lambda: not any(map(is_running, old)))
        after = live.until("m", "serving", 2)
    assert new in pids(after) and other not in [r["parts"][0]["node"] for r in after]
    assert live.served.ask("drain", other, "--undo").returncode == 0
    assert not any(node["drained"] for node in live.served.status()["nodes"])

    live.served.wait(lambda: not all(map(is_running, pids(after))))  # one moves back by itself
    assert other in [r["parts"][0]["node"] for r in live.until("m", "serving", 2)]


@pytest.mark.thorough
def test_the_old_version_comes_back_while_a_new_one_still_loads(live):
    model = SIM | {"name": "m", "gpu": 0}
    live.write(model)
    [old] = live.until("m", "serving", 1)
    live.write(model | {"engine_args": {"sim_load_seconds": 1000}})
    live.served.wait(lambda: live.served.replicas(model="m", state="loading"))
    os.kill(*pids([old]), signal.SIGKILL)
    live.served.wait(
        lambda: live.served.replicas(id=old["id"], state="ready", restarts=old["restarts"] + 1)
    )
    assert live.model("m")["state"] == "rolling"
    live.write(model)
    live.until("m", "serving", 1)


def test_a_restart_waits_for_a_request_that_could_not_move(live):
    live.write(SIM | {"name": "m", "gpu": 0})
    [before] = live.until("m", "serving", 1)
    answers, body = [], chat(n=2, stream=True, max_tokens=300)
    asking = threading.Thread(
        target=lambda: answers.append(live.cluster.http(live.head, CHAT, body))
    )
    asking.start()
    live.served.wait(lambda: live.served.replicas(model="m")[0]["figures"]["requests"])
    with traffic(live.head, ["m"]):
        done = live.served.ask("restart", before["id"])
    asking.join()
    assert done.returncode == 0 and "draining" in done.stdout
    assert answers[0][2].endswith(b"data: [DONE]\n\n")
    [after] = live.served.replicas(model="m")
    assert after["id"] == before["id"] and not pids([after]) & pids([before])


def test_it_follows_the_load_down_to_nothing_and_wakes_again(live):
    scaling = {"min": 0, "max": 2, "target_requests": 3, "down_seconds": 2}
    live.write(SIM | {"name": "m", "gpu": 0, "replicas": scaling})
    live.until("m", "asleep", 0)
    assert b'"m"' in live.cluster.http(live.head, "/v1/models")[2]
    with traffic(live.head, ["m"], live.cluster.hosts, rate=15):
        live.until("m", "serving", 2)
    live.until("m", "asleep", 0)
    assert live.cluster.http(live.head, CHAT, chat())[0] == 200


def test_stuck_engines_are_killed_one_at_a_time_and_a_dead_gateway_comes_back(live):
    live.write(SIM | {"name": "m", "gpu": 0, "replicas": 2, "policy": "round-robin"})
    before = pids(live.until("m", "serving", 2))
    [gateway] = [n["gateway_pid"] for n in live.served.status()["nodes"]][1:]
    for pid in before:
        os.kill(pid, signal.SIGUSR1)  # its /health goes on answering
    os.kill(gateway, signal.SIGKILL)
    asking = [
        threading.Thread(target=live.cluster.http, args=(live.head, CHAT, chat(str(number))))
        for number in range(2)
    ]
    for thread in asking:
        thread.start()

    def both_are_new():
        own = live.served.replicas(model="m")
        assert any(replica["state"] == "ready" for replica in own)
        return all(r["state"] == "ready" and "stuck" in r["last_failure"] for r in own)

    live.served.wait(both_are_new)
    assert not any(map(is_running, before))
    live.cluster.until_ready()
    for thread in asking:
        thread.join()


@pytest.mark.thorough
def test_a_restart_neither_hangs_nor_takes_a_model_down(live):
    live.write(SIM | {"name": "wide", "tensor_parallel": 2, "replicas": 2})
    [running] = live.served.wait(lambda: live.served.replicas(model="wide", state="ready"))
    [waiting] = live.served.replicas(model="wide", state="waiting")
    done = live.served.ask("restart", waiting["id"])
    assert done.returncode == 1 and "To make it fit" in done.stderr

    [bystander] = live.served.replicas(model="bystander")
    [other] = [h.address for h in live.cluster.hosts if h.address != bystander["parts"][0]["node"]]
    assert live.served.ask("drain", other).returncode == 1
    assert "--undo" in live.served.ask("restart", running["id"]).stderr
    assert live.served.ask("drain", other, "--undo").returncode == 0

    live.write(
        SIM | {"name": "wide", "tensor_parallel": 2}, gateway={"limits": {"drain_seconds": 10_000}}
    )
    [running] = live.until("wide", "serving", 1)
    os.kill(running["parts"][0]["pid"], signal.SIGUSR1)  # its /health goes on answering
    asking = threading.Thread(target=live.cluster.http, args=(live.head, CHAT, chat(model="wide")))
    asking.start()
    live.served.wait(lambda: live.served.replicas(model="wide")[0]["figures"]["requests"])
    assert live.served.ask("restart", running["id"]).returncode == 0
    asking.join()
