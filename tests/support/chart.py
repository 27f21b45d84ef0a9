"""The Helm chart, and a real Kubernetes API server on loopback to install it in."""

import json
import os
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import trustme
import yaml

from tests.support.waiting import free_port, require_program, wait_for

CHART = Path(__file__).parents[2] / "deploy/helm/warmgate"
KEY = "a-clients-key"
REQUIRED = {
    "image": {"repository": "registry.example/warmgate"},
    "secrets": {"apiKeys": {"value": KEY}},
}


def example(name):
    return yaml.safe_load((CHART / f"examples/{name}.yaml").read_text())


def one(objects, kind, name=None):
    [found] = [o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"])]
    return found


class Helm:
    def __init__(self, folder):
        require_program("helm")
        self._folder = folder
        # Whatever cluster the user's own settings name is out of reach.
        self.kubeconfig = folder / "kubeconfig"
        self._env = {"PATH": os.environ["PATH"], "HOME": folder, "KUBECONFIG": self.kubeconfig}

    def run(self, *words, values=()):
        for number, layer in enumerate(values):
            (path := self._folder / f"values-{number}.json").write_text(json.dumps(layer))
            words += ("--values", path)
        return subprocess.run(["helm", *words], env=self._env, capture_output=True, text=True)

    def __call__(self, *words, values=()):
        done = self.run(*words, values=values)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def render(self, *values, flags=()):
        text = self("template", "llm", CHART, "-n", "models", *flags, values=[REQUIRED, *values])
        return [found for found in yaml.safe_load_all(text) if found]


def _any_fields(kind, group, version):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "scope": "Namespaced",
            "versions": [{"name": version, **served}],
        },
    }


class ApiServer:
    def __init__(self, launcher, kubeconfig):
        require_program("etcd")
        require_program("kube-apiserver")
        folder, port, self._token = launcher.folder, free_port(), secrets.token_hex()
        self._url, self._tls = f"https://127.0.0.1:{port}", ssl.create_default_context()
        authority = trustme.CA()
        authority.configure_trust(self._tls)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(certificate := folder / "cert.pem")
        issued.private_key_pem.write_to_path(key := folder / "key.pem")
        (folder / "tokens").write_text(f"{self._token},test,test,system:masters\n")
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd = launcher.start(
            *("etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync"),
            *("--listen-client-urls", store, "--advertise-client-urls", store),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", f"default={peer}"),
        )
        server = launcher.start(
            *("kube-apiserver", "--etcd-servers", store, "--secure-port", port),
            *("--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1"),
            *("--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "10.96.0.0/24"),
            *("--tls-cert-file", certificate, "--tls-private-key-file", key),
            *("--token-auth-file", folder / "tokens", "--authorization-mode", "RBAC"),
            *("--service-account-key-file", key, "--service-account-signing-key-file", key),
            *("--service-account-issuer", self._url),
        )
        etcd.close, server.close = etcd.kill_family, server.kill_family  # nothing to save
        wait_for(lambda: self.ask("GET", "/readyz")[0] == 200, 120, lambda: server.output)
        cluster = {"server": self._url, "certificate-authority": str(folder / "ca.pem")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        kubeconfig.touch(0o600)
        kubeconfig.write_text(json.dumps(config))
        self._define_kinds()

    def _define_kinds(self):
        ray = _any_fields("RayCluster", "ray.io", "v1")
        if path := os.environ.get("RAYCLUSTER_CRD"):
            ray = yaml.load(Path(path).read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        monitor = _any_fields("PodMonitor", "monitoring.coreos.com", "v1")
        scrape = _any_fields("ScrapeConfig", "monitoring.coreos.com", "v1alpha1")
        for kind in (ray, monitor, scrape):
            assert not (problem := self.create(kind)), problem
            spec = kind["spec"]
            path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
            wait_for(lambda path=path: self.ask("GET", path)[0] == 200)

    def ask(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        try:
            reply = urllib.request.urlopen(request, timeout=60, context=self._tls)
        except urllib.error.HTTPError as error:
            reply = error
        except OSError:
            return None, b""
        with reply:
            return reply.status, reply.read()

    @staticmethod
    def path(version, kind, namespace=None):
        path = f"/apis/{version}" if "/" in version else f"/api/{version}"
        path += f"/namespaces/{namespace}" if namespace else ""
        return f"{path}/{kind.lower()}s".replace("policys", "policies").replace("sss", "sses")

    def get(self, version, kind, namespace, name):
        status, body = self.ask("GET", f"{self.path(version, kind, namespace)}/{name}")
        return json.loads(body) if status == 200 else None

    def create(self, thing, dry=False):
        """Returns why it was refused, if it was."""
        path = self.path(thing["apiVersion"], thing["kind"], thing["metadata"].get("namespace"))
        query = "?fieldValidation=Strict" + "&dryRun=All" * dry
        status, body = self.ask("POST", path + query, thing)
        return None if status == 201 else f"{thing['kind']}: {status} {body.decode()}"
