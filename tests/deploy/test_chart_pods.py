"""The rendered containers run, with their own commands, environment, mounts, probes and hooks."""

import contextlib
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chart import KEY, Helm, example, one
from tests.support.kuberay import Operator, with_pods
from tests.support.pods import Cluster
from tests.support.traffic import traffic
from tests.support.waiting import require_program

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Name three rivers."}]


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path)


@pytest.fixture
def kubernetes(tmp_path, network):
    with contextlib.closing(Cluster(tmp_path, network)) as cluster:
        yield cluster


def chat(pod, model="chat", key=KEY):
    body = {"model": model, "messages": MESSAGES, "max_tokens": 2}
    return pod.http("/v1/chat/completions", body, key=key)


def begin_stream(pod, model, tokens):
    body = {"model": model, "messages": MESSAGES, "max_tokens": tokens, "stream": True}
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    url = f"http://{pod.host.address}:8000/v1/chat/completions"
    with pod.host.entered():
        reply = urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=120
        )
    assert reply.readline().startswith(b"data:")
    return reply


def assert_whole(stream):
    with stream:
        text = stream.read().decode()
    assert '"error"' not in text and text.endswith("data: [DONE]\n\n"), text[-500:]


def delete(kubernetes, *pods):
    """Kubernetes ends all containers of a pod at the same time."""
    containers = [container for pod in pods for container in pod.containers.values()]
    with ThreadPoolExecutor(len(containers)) as threads:
        printed = "".join(threads.map(lambda container: container.end(), containers))
    for pod in pods:
        kubernetes.pods.remove(pod)
    return printed


def test_a_cluster_starts_follows_its_file_and_ends_without_cutting_a_request(helm, kubernetes):
    require_program("wget")
    values = example("two-nodes")
    values["config"]["models"][0] |= {"engine": "sim", "engine_args": {"sim_load_seconds": 3}}
    # Resuming would hide a stream that was cut.
    values["config"]["gateway"] = {"resume": False, "limits": {"unready_seconds": 1}}
    values["monitoring"] = {"scrapeConfig": True}
    values["secrets"] = {"metricsKey": {"value": KEY}}
    first = helm.render(values)
    head, *workers = kubernetes.apply(with_pods(first))
    token = kubernetes.secret("llm-secrets", "cluster-token")

    def replicas(state):
        code, _, body = head.http("/status", port=8001, key=token)
        return [r for r in json.loads(body)["replicas"] if r["state"] == state] if code else []

    # Nothing but the head's own script can bring the controller back.
    kubernetes.until(lambda: head.containers)
    kubernetes.until(lambda: head.containers["ray"].processes("warmgate", "serve"))[0].kill()

    # While the model loads, every pod is alive and none gets requests.
    kubernetes.until(lambda: replicas("loading") and all(p.passes("liveness") for p in workers))
    assert head.passes("liveness")
    assert not kubernetes.behind("llm")

    kubernetes.until(lambda: len(kubernetes.behind("llm")) == 3)
    [replica] = replicas("ready")
    assert {part["node"] for part in replica["parts"]} == {pod.name for pod in workers}
    assert [chat(pod)[0] for pod in kubernetes.pods] == [200] * 3
    assert chat(head, key="wrong")[0] == 401
    assert replica["id"] in head.containers["ray"].execute("warmgate", "status").stdout

    # Prometheus finds the controller and the engine where its ScrapeConfig says.
    [discovery] = one(first, "ScrapeConfig")["spec"]["httpSDConfigs"]
    header = "Authorization: Bearer " + kubernetes.secret(
        **discovery["authorization"]["credentials"]
    )

    def fetch(url):
        done = head.containers["gateway"].execute("wget", "-qO-", "--header", header, url)
        assert done.returncode == 0, url
        return done.stdout

    pages = [
        fetch(f"http://{found['targets'][0]}{found['labels']['__metrics_path__']}")
        for found in json.loads(fetch(discovery["url"]))
    ]
    assert sorted("vllm:" in page for page in pages) == [False, True]

    # An upgrade brings another model and another key to the pods that run.
    slow = {"source": "slow", "engine": "sim", "gpu": 0, "cpus": 1}
    values["config"]["models"].append(slow | {"engine_args": {"sim_step_seconds": 0.05}})
    secrets = {
        "apiKeys": {"value": f"{KEY},another-clients-key"},
        "clusterToken": {"value": token},
        "rayToken": {"value": kubernetes.secret("llm-secrets", "ray-token")},
    }
    second = helm.render(values, {"secrets": secrets})
    assert one(second, "RayCluster") == one(first, "RayCluster")
    kubernetes.apply(with_pods(second))
    kubernetes.until(
        lambda: all(chat(pod, "slow", "another-clients-key")[0] == 200 for pod in kubernetes.pods)
    )
    ready = {found["model"]: found for found in replicas("ready")}
    assert ready["chat"]["parts"] == replica["parts"]

    # One pod ends under a stream, which enters by it and runs on it.
    leaving, staying = sorted(workers, key=lambda p: p.name != ready["slow"]["parts"][0]["node"])
    stream = begin_stream(leaving, "slow", 100)
    assert "holds no replica" in delete(kubernetes, leaving)
    assert_whole(stream)
    kubernetes.until(lambda: chat(head, "slow")[0] == 200)
    assert [r["parts"][0]["node"] for r in replicas("ready")] == [staying.name]

    # All end at once, as under `helm uninstall`.
    stream = begin_stream(head, "slow", 120)
    assert delete(kubernetes, head, staying).count("holds no replica") == 2
    assert_whole(stream)


def test_under_the_autoscaler_a_gateway_restarts_itself_and_still_ends(helm, kubernetes):
    growing = {"autoscaling": {"enabled": True}, "workers": {"gpu": {"maxReplicas": 4}}}
    objects = with_pods(helm.render(example("two-nodes"), growing))
    head = one(objects, "Pod", "llm-headgroup-0")
    assert head["spec"]["restartPolicy"] == "Never"
    del head["spec"]["containers"][0]  # Ray has no part in this
    [pod] = kubernetes.apply([thing for thing in objects if thing["kind"] != "Pod"] + [head])
    kubernetes.until(lambda: pod.http("/livez")[0] == 200)
    container = pod.containers["gateway"]
    [gateway] = container.processes("bin/warmgate", "gateway")
    gateway.kill()
    kubernetes.until(lambda: not gateway.is_running() and pod.http("/livez")[0] == 200)
    delete(kubernetes, pod)
    assert container.process.returncode == 0


def test_rays_autoscaler_takes_a_group_from_zero_to_its_most_and_back(helm, kubernetes, launch):
    scaling = {"min": 0, "max": 3, "target_requests": 1, "down_seconds": 3}
    values = example("two-nodes") | {"noAuth": True, "secrets": {"apiKeys": {"value": ""}}}
    values["config"] = {
        "models": [{"source": "m", "engine": "sim", "accelerator": "L4", "replicas": scaling}],
        "gateway": {"resume": False, "limits": {"unready_seconds": 0}},
    }
    values["workers"]["gpu"] |= {"replicas": 0, "maxReplicas": 2, "accelerator": "L4"}
    values["workers"]["cpu"] = {
        "replicas": 0,
        "maxReplicas": 2,
        "resources": {"limits": {"cpu": 1}},
    }
    # Any less, and Ray may take a new pod back before a busy machine has started an actor on it.
    values["autoscaling"] = {"enabled": True, "idleTimeoutSeconds": 12}
    operator = Operator(kubernetes, helm.render(values))
    head, token = operator.head, kubernetes.secret("llm-secrets", "cluster-token")

    def replicas(state):
        operator.reconcile()
        assert autoscaler.process.poll() is None, autoscaler.output
        status = json.loads(head.http("/status", port=8001, key=token)[2])
        return [replica for replica in status["replicas"] if replica["state"] == state]

    kubernetes.until(lambda: head.is_ready)
    autoscaler = operator.start_autoscaler(launch)
    with traffic(head.host, ["m"], rate=10):
        kubernetes.until(lambda: len(replicas("ready")) == 2, 200)
        [waiting] = kubernetes.until(lambda: replicas("waiting"))
    assert "`maxReplicas` allows no more (gpu has 2)" in waiting["reason"]
    assert [pod.name for pod in operator.workers] == ["llm-gpu-0", "llm-gpu-1"]
    kubernetes.until(lambda: not replicas("ready") and not operator.workers)
    assert head.passes("readiness")


def test_proxies_find_the_servers_and_each_other(helm, kubernetes):
    objects = with_pods(helm.render(example("proxy")))
    command = ["python", "-m", "warmgate.engine.sim", "serve", "chat", "--host", "0.0.0.0"]
    server = {
        "name": "vllm",
        "args": [*command, "--port", "8000"],
        "ports": [],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}},
    }
    user = {"runAsUser": 1000, "runAsGroup": 1000}
    spec = {"containers": [server], "securityContext": user}
    for name in ("vllm-0", "vllm-1"):
        metadata = {"name": name, "labels": {"app": "vllm"}}
        objects.append({"kind": "Pod", "metadata": metadata, "spec": spec})
    *proxies, first, second = kubernetes.apply(objects)

    def is_whole(proxy):
        metrics = proxy.http("/metrics", key=KEY)[2].decode()
        wanted = (first.host.address, second.host.address, "warmgate_peers 1")
        return all(text in metrics for text in wanted)

    kubernetes.until(lambda: kubernetes.behind("llm") == proxies and all(map(is_whole, proxies)))
    assert [chat(proxy)[0] for proxy in proxies] == [200, 200]
    assert all(proxy.passes("liveness") for proxy in proxies)
    kubernetes.until(lambda: '"/v1/chat/completions"' in kubernetes.logs())  # the file's access log
