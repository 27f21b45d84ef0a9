"""What the chart renders, and what a real API server makes of it."""

import os

import pytest
import redis
import yaml

from tests.support.chart import CHART, KEY, REQUIRED, ApiServer, Helm, example, one
from tests.support.kuberay import with_pods
from tests.support.tenants import entry
from tests.support.waiting import free_port, require_program, wait_for
from warmgate.engine.config.config_file import load_config
from warmgate.routing.protocol.table import GatewaySettings

EXAMPLES = sorted(path.stem for path in (CHART / "examples").iterdir())
TWO_NODES = example("two-nodes")
OPTIONS = {
    "image": {"tag": "7", "pullSecrets": ["registry"]},
    "secrets": {
        "apiKeys": {"value": "", "existingSecret": "keys", "key": "all"},
        "hubToken": {"value": "for-the-hub"},
        "upstreamKeys": {"value": "for-upstreams"},
        "metricsKey": {"existingSecret": "prometheus"},
    },
    "pod": {
        "labels": {"team": "search"},
        "annotations": {"note": "any"},
        "env": {
            "BYTES": 1073741824,
            "ON": True,
            "AT": {"fieldRef": {"fieldPath": "spec.nodeName"}},
        },
        "envFrom": [{"secretRef": {"name": "bucket"}}],
        "volumes": [{"name": "adapters", "emptyDir": {}}],
        "volumeMounts": [{"name": "adapters", "mountPath": "/adapters"}],
        "modelCache": {"persistentVolumeClaim": {"claimName": "weights"}},
        "nodeSelector": {"pool": "models"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
    },
    "service": {"name": "api", "type": "LoadBalancer", "port": 80, "annotations": {"lb": "inner"}},
    "serviceAccount": {"annotations": {"role": "reads-weights"}},
    "disruptionBudget": {"protectHead": True},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "search"}}}]},
    "monitoring": {"podMonitor": True, "scrapeConfig": True, "labels": {"release": "prometheus"}},
}
ROOT = CHART.parents[2]
EVERY_FILE = [*sorted(ROOT.glob("examples/*.yaml")), *ROOT.glob("tests/**/every-key*.yaml")]
AUTOSCALING = {"autoscaling": {"enabled": True}, "workers": {"gpu": {"maxReplicas": 6}}}
RAY_OPTIONS = {
    "faultTolerance": {"redisAddress": "valkey:6379", "redisUsername": "ray"},
    "secrets": {"redisPassword": {"value": "for-redis"}},
    "head": {"modelCache": {"emptyDir": {}}},
    "workers": {
        "gpu": {"resources": {"limits": {"rdma/ib": 1}}, "env": {"ON": "0"}},
        "cpu": {"replicas": 1, "resources": {"requests": {"cpu": "1500m"}}},
    },
}
TLS = {
    "tls": {"secretName": "certificate"},
    "ingress": {"host": "llm.example.com", "className": "nginx"},
    "monitoring": {"podMonitor": True, "tlsConfig": {"serverName": "llm.example.com"}},
    "secrets": {"metricsKey": {"value": KEY}},
}
CASES = {name: [example(name)] for name in EXAMPLES} | {
    "ray-options": [TWO_NODES, OPTIONS, RAY_OPTIONS, AUTOSCALING],
    "proxy-options": [example("proxy"), OPTIONS],
    "tls": [TWO_NODES, TLS],
    "own-store": [example("proxy"), {"config": {"responses": {"keep_days": 1}}}],
    "bare-proxy": [
        {"mode": "proxy", "proxy": {"upstreams": ["a:1", "b:2"]}},
        {"noAuth": True, "secrets": {"apiKeys": {"value": ""}}},
    ],
}


@pytest.fixture(scope="module")
def helm(tmp_path_factory):
    return Helm(tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="module")
def api(launch_once, helm):
    server = ApiServer(launch_once, helm.kubeconfig)
    strictest = {"name": "models", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    assert not server.create({"apiVersion": "v1", "kind": "Namespace", "metadata": strictest})
    assert not server.create(one(helm.render(TWO_NODES), "ServiceAccount"))  # pods need it
    return server


def refusals(api, objects):
    found = [api.create(thing, dry=True) for thing in with_pods(objects)]
    return [refusal for refusal in found if refusal and "AlreadyExists" not in refusal]


def env_of(container):
    return {one["name"]: one.get("value") or one["valueFrom"] for one in container["env"]}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_api_server_accepts_every_object_and_pod(api, helm, case):
    assert refusals(api, helm.render(*CASES[case])) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "refusal"),
    [
        ({"tolerations": [{"keys": "spot", "operator": "Exists"}]}, "unknown field"),
        ({"volumeMounts": [{"name": "absent", "mountPath": "/a"}]}, "Not found"),
        ({"containerSecurityContext": {"allowPrivilegeEscalation": True}}, "PodSecurity"),
    ],
)
def test_the_api_server_refuses_a_wrong_pod(api, helm, mistake, refusal):
    found = refusals(api, helm.render(TWO_NODES, {"workers": {"gpu": mistake}}))
    assert found and all(refusal in text for text in found)


@pytest.mark.slow
def test_only_kuberays_own_definition_refuses_a_wrong_cluster(api, helm):
    cluster = one(helm.render(TWO_NODES), "RayCluster")
    cluster["spec"]["headGroupSpec"]["headServices"] = {}
    is_refused = "unknown field" in (api.create(cluster, dry=True) or "")
    assert is_refused == bool(os.environ.get("RAYCLUSTER_CRD"))


@pytest.mark.slow
def test_the_service_moves_to_a_second_release_and_back(api, helm):
    def service():
        spec = api.get("v1", "Service", "default", "api")["spec"]
        return spec["clusterIP"], spec["selector"]["warmgate/release"]

    def move_to(release):
        taking = ("--reuse-values", "--set", "service.create=true", "--take-ownership")
        helm("upgrade", release, CHART, *taking)

    values = [REQUIRED, TWO_NODES, {"service": {"name": "api"}}]
    helm("install", "blue", CHART, values=values)
    address, _ = service()
    helm("install", "green", CHART, "--set", "image.tag=next,service.create=false", values=values)
    assert service() == (address, "blue")
    for release in ("green", "blue", "green"):
        move_to(release)
        assert service() == (address, release)
    helm("uninstall", "blue")
    assert not api.get("ray.io/v1", "RayCluster", "default", "blue")
    assert service() == (address, "green")


@pytest.mark.slow
def test_an_upgrade_keeps_the_tokens_and_the_autoscalers_choice(api, helm):
    def cluster():
        return api.get("ray.io/v1", "RayCluster", "default", "kept")

    helm("install", "kept", CHART, values=[REQUIRED, TWO_NODES, AUTOSCALING])
    before = api.get("v1", "Secret", "default", "kept-secrets")["data"]
    assert len(set(before.values())) == 3
    scaled = cluster()
    scaled["spec"]["workerGroupSpecs"][0] |= {"replicas": 5, "scaleStrategy": {}}
    path = api.path("ray.io/v1", "RayCluster", "default")
    assert api.ask("PUT", f"{path}/kept?fieldManager=autoscaler", scaled)[0] == 200

    force = ["--force-conflicts"] if "--force-conflicts" in helm("upgrade", "--help") else []
    helm("upgrade", "kept", CHART, "--reuse-values", "--set", "secrets.apiKeys.value=new", *force)
    after = api.get("v1", "Secret", "default", "kept-secrets")["data"]
    assert after == before | {"api-keys": "bmV3"}
    assert cluster()["spec"]["workerGroupSpecs"][0]["replicas"] == 5


def test_rays_autoscaler_reads_the_cluster(helm):
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr as read,
    )

    kinds = read(one(helm.render(TWO_NODES, AUTOSCALING), "RayCluster"))["available_node_types"]
    gpu = kinds["gpu"]
    assert (gpu["min_workers"], gpu["max_workers"], gpu["resources"]["GPU"]) == (2, 6, 1)
    assert kinds["headgroup"]["resources"]["CPU"] == 0


@pytest.mark.parametrize("name", EXAMPLES)
def test_warmgate_reads_each_examples_file(helm, tmp_path, monkeypatch, name):
    monkeypatch.setenv("STORE_PASSWORD", "any")
    values = example(name)
    values["config"].setdefault("gateway", {})["limits"] = {"buffered_bytes": 2**33}
    text = one(helm.render(values), "ConfigMap")["data"]["warmgate.yaml"]
    (tmp_path / "file").write_text(text)
    config = load_config(tmp_path / "file", with_models=values.get("mode") != "proxy")
    assert config.gateway.limits.buffered_bytes == 2**33
    assert len(config.models) == len(values["config"].get("models", []))


def test_a_file_passes_as_written_and_sets_the_time_to_end(helm, tmp_path):
    text = "# {{ kept }}\r\ngateway: {limits: {drain-seconds: 600.5}}\r\nmodels: [{source: m}]"
    (tmp_path / "file").write_text(text, newline="")
    objects = with_pods(helm.render(flags=["--set-file", f"config={tmp_path / 'file'}"]))
    assert one(objects, "ConfigMap")["data"]["warmgate.yaml"] == text
    assert 610 < one(objects, "Pod")["spec"]["terminationGracePeriodSeconds"] < 700


def test_pods_get_as_long_to_end_as_warmgate_takes_by_default(helm):
    limits = GatewaySettings().limits
    same = {"drain_seconds": limits.drain_seconds, "unready_seconds": limits.unready_seconds}
    spelt_out = helm.render(TWO_NODES, {"config": {"gateway": {"limits": same}}})
    assert one(helm.render(TWO_NODES), "RayCluster") == one(spelt_out, "RayCluster")


def test_settings_reach_the_pods_that_they_are_for(helm):
    objects = with_pods(helm.render(*CASES["ray-options"]))
    head, gpu, cpu = (
        one(objects, "Pod", f"llm-{group}-0")["spec"] for group in ("headgroup", "gpu", "cpu")
    )
    assert [t["key"] for t in gpu["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert [t["key"] for t in cpu["tolerations"]] == ["spot"]
    assert {"name": "model-cache", "emptyDir": {}} in head["volumes"]
    assert {"name": "model-cache", **OPTIONS["pod"]["modelCache"]} in gpu["volumes"]
    assert [env_of(pod["containers"][0])["ON"] for pod in (gpu, cpu)] == ["0", "true"]
    assert [pod["automountServiceAccountToken"] for pod in (head, gpu)] == [True, False]
    ray, gateway = map(env_of, gpu["containers"])
    assert ray["BYTES"] == "1073741824"
    assert ray["HF_TOKEN"] == {"secretKeyRef": {"name": "llm-secrets", "key": "hub-token"}}
    assert sorted(gateway) == ["WARMGATE_API_KEYS_FILE", "WARMGATE_CLUSTER_TOKEN"]
    assert one(objects, "PodDisruptionBudget", "llm")["spec"]["minAvailable"] == 2
    assert "api-keys" not in one(objects, "Secret", "llm-secrets")["data"]


@pytest.mark.parametrize("case", ["ray-options", "proxy-options"])
def test_every_selector_finds_its_pods(helm, case):
    objects = with_pods(helm.render(*CASES[case]))
    labels = [thing["metadata"]["labels"] for thing in objects if thing["kind"] == "Pod"]

    def count(selector):
        return sum(selector.items() <= own.items() for own in labels)

    assert count(one(objects, "Service", "api")["spec"]["selector"]) == len(labels)
    assert count(one(objects, "PodMonitor")["spec"]["selector"]["matchLabels"]) == len(labels)
    assert count(one(objects, "NetworkPolicy")["spec"]["podSelector"]["matchLabels"]) == len(labels)
    budgets = [thing["spec"] for thing in objects if thing["kind"] == "PodDisruptionBudget"]
    # A pod under two budgets can never be evicted.
    assert sum(count(budget["selector"]["matchLabels"]) for budget in budgets) == len(labels)


@pytest.mark.parametrize("name", ["two-nodes", "proxy"])
def test_a_key_left_empty_is_as_good_as_none(helm, name):
    values = example(name)
    values["config"]["gateway"] = {"limits": {"drain_seconds": None}}
    emptied = {
        "pod": dict.fromkeys(["labels", "annotations", "tolerations", "volumeMounts", "env"]),
        "head": {"resources": None},
        "proxy": {"upstreams": None},
    }
    kind = "Deployment" if name == "proxy" else "RayCluster"
    made = one(helm.render(values, emptied), kind)
    assert made == one(helm.render(values), kind)
    assert "terminationGracePeriodSeconds: 153" in yaml.safe_dump(made)


def test_a_file_in_utf_16_is_refused(helm, tmp_path):
    (tmp_path / "file").write_text("models: [{source: m}]", "utf-16")
    done = helm.run(
        "template", CHART, "--set-file", f"config={tmp_path / 'file'}", values=[REQUIRED]
    )
    assert done.returncode and "UTF-8" in done.stderr


def test_a_gateway_can_have_a_mount(helm):
    mount = {"name": "policy", "mountPath": "/policy"}
    objects = with_pods(helm.render(TWO_NODES, {"gateway": {"volumeMounts": [mount]}}))
    assert mount in one(objects, "Pod", "llm-gpu-0")["spec"]["containers"][1]["volumeMounts"]


@pytest.mark.parametrize("name", ["two-nodes", "proxy"])
def test_tenants_can_be_the_only_keys_and_their_change_replaces_no_pod(helm, name):
    def render(*tenants):
        values = {"config": {"tenants": tenants}, "monitoring": {"podMonitor": True}}
        secrets = {"apiKeys": {"value": ""}, "metricsKey": {"existingSecret": "admin"}}
        objects = helm.render(example(name), values | {"secrets": secrets})
        file = yaml.safe_load(one(objects, "ConfigMap")["data"]["warmgate.yaml"])
        assert file["tenants"] == list(tenants)
        [scraped] = one(objects, "PodMonitor")["spec"]["podMetricsEndpoints"]
        assert scraped["authorization"]["credentials"]["name"] == "admin"
        return str(one(objects, "Deployment" if name == "proxy" else "RayCluster"))

    pods = render(entry("a"))
    assert pods == render(entry("a"), entry("b"))
    assert "--no-auth" not in pods and "api-keys" not in pods
    assert ("--tenants-only" in pods) == (name != "proxy")


def test_who_reads_the_file_gets_the_stores_password(helm):
    values, secret = example("store"), {"secretKeyRef": {"name": "valkey", "key": "password"}}
    [proxy] = one(helm.render(values), "Deployment")["spec"]["template"]["spec"]["containers"]
    assert env_of(proxy)["STORE_PASSWORD"] == secret
    objects = with_pods(helm.render(TWO_NODES, {key: values[key] for key in ("secrets", "config")}))
    pods = [thing["spec"] for thing in objects if thing["kind"] == "Pod"]
    found = [env_of(one).get("STORE_PASSWORD") for pod in pods for one in pod["containers"]]
    assert found[0] == secret and not any(found[1:])


def test_no_secret_is_written_in_the_clear(helm):
    text = yaml.safe_dump(helm.render(TWO_NODES, RAY_OPTIONS))
    assert KEY not in text and "for-redis" not in text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("image.repository=", "No image is published"),
        ("secrets.apiKeys.value=", "noAuth=true"),
        ("noAuth=true", "either secrets.apiKeys"),
        ("secrets.apiKeys.existingSecret=keys", "Keep one"),
        ("config=warmgate.yaml", "--set-file"),
        ("image.repository=host:5000/warmgate:1", "image.tag"),
        ("autoscaling.enabled=true", "has maxReplicas"),
        ("pod.volumeMounts[0].mountPath=/dev/shm/", "pod.shmSize"),
        ("config.models=null", "lists no models"),
        ("workers.gpu.maxReplicas=1", "below its replicas"),
        ("workers.gpu.replica=1", "replica"),
        ("workers.other.replicas=1", "resources"),
        ("mode=proxy", "proxy.selector"),
        ("mode=proxy,proxy.selector.app=vllm", "starts no Ray"),
        ("monitoring.scrapeConfig=true", "secrets.metricsKey"),
        ("config.store=redis://:hunter2@valkey", "secrets.storePassword"),
        ("config.store=redis://:$\\{STORE_PASSWORD\\}@valkey", "Set secrets.storePassword"),
        ("config.gateway.access_log=$\\{LOG\\}", "${LOG}, which no pod is given"),
        ("config.models[0].source=m,config.models[0].env.A=$\\{B\\}", "${B}, which no pod"),
        ("config.tenants[0].name=a,config.tenants[0].priorty=low", "priorty is an unknown key"),
        ("config.tenants[0].name=a,config.tenants[0].priority=soon", "priority has a value"),
        ("config.tenants[0].name=a,config.tenants[0].keys[0]=hunter2", "only a key's hash"),
        ("config.tenants[0].name=a,config.tenants[0].keys[0].hash=hunter2", "only a key's hash"),
        ("config.tenants[0].name=a,config.tenants[0].keys=hunter2", "keys has a value"),
        ("config.tenants[0].priority=low", "lacks `name`"),
        ("config.gateway.limits.queue_second=1", "queue_second is an unknown key"),
        ("config.routing[0]=prefix", "cannot be a list"),
        ("config.models[0].source=m,config.models[0].env.HF_TOKEN=hunter2", "would show"),
        (f"config.x-note=sk-{'0' * 48}", "looks like a key"),
    ],
)
def test_wrong_values_are_refused_with_the_way_out(helm, flag, message):
    values = [REQUIRED, TWO_NODES]
    done = helm.run("template", "llm", CHART, "--set", flag, values=values)
    assert done.returncode and message in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize("file", EVERY_FILE, ids=lambda path: path.stem)
def test_it_takes_every_file_that_warmgate_takes(helm, file):
    anything = {"pod": {"envFrom": [{"secretRef": {"name": "variables"}}]}}
    assert helm.render(anything | {"config": file.read_text()})


@pytest.mark.parametrize(
    "text", ["# Kept.\nresponses: {keep_days: 1}\n...\n", "{responses: {keep_days: 1}, store: }"]
)
def test_it_brings_a_store_that_works(helm, launch, monkeypatch, text):
    objects = helm.render(example("proxy") | {"config": text})
    [valkey] = one(objects, "StatefulSet")["spec"]["template"]["spec"]["containers"]
    [gateway] = one(objects, "Deployment")["spec"]["template"]["spec"]["containers"]
    assert env_of(valkey).items() <= env_of(gateway).items()
    monkeypatch.setenv("OWN_STORE_PASSWORD", "secret")
    written = one(objects, "ConfigMap")["data"]["warmgate.yaml"]
    (file := launch.folder / "file").write_text(written)
    store = load_config(file, with_models=False).store
    assert store == "redis://:secret@llm-store.models.svc:6379/0"
    assert written.startswith("# Kept.") == text.startswith("#")
    require_program("valkey-server")
    own = {"$(OWN_STORE_PASSWORD)": "secret", "/data": launch.folder}
    words = [*valkey["command"], *(own.get(word, word) for word in valkey["args"])]
    server = launch.start(*words, "--bind", "127.0.0.1", "--port", port := free_port())
    wait_for(lambda: "Ready to accept" in server.output)
    settings = redis.Redis("127.0.0.1", port, password="secret").config_get("*")
    assert (settings["appendonly"], settings["maxmemory"]) == ("yes", str(2**30))


@pytest.mark.parametrize("config", [None, "gateway: {resume: false}\n"])
def test_gateways_find_their_certificate(helm, tmp_path, config):
    objects = helm.render(example("proxy") | {"config": config}, TLS)
    (tmp_path / "file").write_text(one(objects, "ConfigMap")["data"]["warmgate.yaml"])
    settings = load_config(tmp_path / "file", with_models=False).gateway
    [gateway] = one(objects, "Deployment")["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in gateway["volumeMounts"]}
    assert settings.tls.key == f"{mounts['tls']}/tls.key" and settings.resume == (not config)
    assert "HTTPS" in one(objects, "Ingress")["metadata"]["annotations"].values()
    assert one(objects, "PodMonitor")["spec"]["podMetricsEndpoints"][0]["scheme"] == "https"


def test_a_host_cache_is_not_held_to_the_usual_shared_memory(helm):
    config = {"models": [TWO_NODES["config"]["models"][0] | {"host_cache": "200GiB"}]}
    pods = [o for o in with_pods(helm.render(TWO_NODES, {"config": config})) if o["kind"] == "Pod"]
    shared = [v for pod in pods for v in pod["spec"]["volumes"] if v["name"] == "shm"]
    assert shared == [{"name": "shm", "emptyDir": {"medium": "Memory"}}] * 3
