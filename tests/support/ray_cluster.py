"""A real Ray cluster on namespace hosts, each with its own `ray start`. Its GPUs are declared."""

import json
import os
import subprocess
import sys

import psutil

from tests.support.processes import BIN, http, warmgate
from tests.support.waiting import wait_for
from warmgate.engine.engine_args import parse_flags

TOKEN = "the-cluster-token"


class RayCluster:
    def __init__(self, launcher, network):
        self._launcher, self._network = launcher, network
        self.hosts, self.rays = [], {}
        # With this file in its home, Ray does not ask the cloud metadata address where it runs.
        (launcher.folder / "ray_bootstrap_config.yaml").write_text("{}")
        home = os.path.expanduser("~")
        self.env = {
            "HOME": str(launcher.folder),
            "HF_HOME": os.environ.get("HF_HOME", f"{home}/.cache/huggingface"),
            "XDG_DATA_HOME": os.environ.get("XDG_DATA_HOME", f"{home}/.local/share"),
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "0123456789abcdef",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }

    @property
    def head(self):
        return self.hosts[0]

    @property
    def address(self):
        return f"{self.head.address}:6379"

    def add(self, gpus=0, cpus=4, env=None, flags="", host=None):
        if host is None:
            self.hosts.append(host := self._network.host())
        line = f"start --block --node-ip-address {host.address} --num-cpus {cpus} --num-gpus {gpus}"
        line += f" --object-store-memory 80000000 {flags} "
        line += (
            "--head --include-dashboard=false" if host is self.head else f"--address {self.address}"
        )
        # A /tmp/ray of its own, as on a machine of its own.
        private = [
            "sh",
            "-c",
            'mkdir -p /tmp/ray && mount -t tmpfs none /tmp/ray && exec "$@"',
            "-",
        ]
        self.rays[host] = ray = self._launcher.start(
            *host.prefix, *private, BIN / "ray", *line.split(), env=self.env | (env or {})
        )
        ray.close = ray.kill_family  # asked nicely, it takes half a minute
        ray.wait_for_output("--block")
        return host

    def on(self, host):
        """A command prefix: beside that host's raylet."""
        return ["nsenter", "--target", str(self.rays[host].process.pid), "--net", "--mount"]

    def kill_node(self, host):
        self.rays[host].kill_family()

    def serve(self, *models, flags=(), env=None, **sections):
        served = self._launcher.serve(
            *("-c", self._launcher.file(*models, **sections), "--ray-address", self.address),
            *("--host", "0.0.0.0", "--no-auth", *flags),
            prefix=self.on(self.head),
            env=self.env | {"WARMGATE_CLUSTER_TOKEN": TOKEN} | (env or {}),
            ports=(8000, 8001),
        )
        served.entered = self.head.entered
        return served

    def run(self, *words):
        return warmgate(
            *words, "--ray-address", self.address, prefix=self.on(self.head), env=self.env
        )

    def ask_ray(self, expression):
        code = f"import json, ray; ray.init('{self.address}'); print(json.dumps({expression}))"
        command = [*self.on(self.head), sys.executable, "-c", code]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def ray_status(self):
        command = [*self.on(self.head), BIN / "ray", "status", "--address", self.address]
        return subprocess.run(
            command, env=os.environ | self.env, capture_output=True, text=True
        ).stdout

    def reserved(self):
        """The bundles of each placement group."""
        groups = self.ask_ray("list(ray.util.placement_group_table().values())")
        return [list(g["bundles"].values()) for g in groups if g["state"] != "REMOVED"]

    def http(self, host, path, body=None, port=8000, **options):
        with self.head.entered():
            return http(f"http://{host.address}:{port}{path}", body, **options)

    def until_ready(self, *hosts):
        for host in hosts or self.hosts:
            wait_for(lambda host=host: self.http(host, "/readyz")[0] == 200)

    def warmgates_processes(self):
        family = [process for ray in self.rays.values() for process in ray.family()]
        return [
            p
            for p in family
            if any(w in _command(p) for w in ("-m warmgate.", "keeper.py", "vllm"))
        ]


def _command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def given_to(part):
    """The flags and the environment of a running engine."""
    process = psutil.Process(part["pid"])
    return parse_flags(process.cmdline()[4:]), process.environ()
