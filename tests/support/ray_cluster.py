"""A real Ray cluster on namespace hosts, each with its own `ray start`. Its GPUs are declared."""

import json
import os
import subprocess
import sys

import psutil

from bench.ray_hosts import RAY_PORT, beside_raylet, ray_environment, ray_start, warmgates_processes
from tests.support.processes import BIN, http, warmgate
from tests.support.waiting import require_program, wait_for
from warmgate.engine.config.engine_args import parse_flags

TOKEN = "the-cluster-token"


class RayCluster:
    def __init__(self, launcher, network, bin=BIN):
        self.bin = bin
        self._launcher, self._network = launcher, network
        self.hosts, self.rays = [], {}
        home = os.path.expanduser("~")
        self.env = ray_environment(launcher.folder) | {
            "HF_HOME": os.environ.get("HF_HOME", f"{home}/.cache/huggingface"),
            "XDG_DATA_HOME": os.environ.get("XDG_DATA_HOME", f"{home}/.local/share"),
            "HF_HUB_OFFLINE": "1",
        }

    @property
    def head(self):
        return self.hosts[0]

    @property
    def address(self):
        return f"{self.head.address}:{RAY_PORT}"

    def add(self, gpus=0, cpus=4, env=None, flags="", host=None):
        if host is None:
            self.hosts.append(host := self._network.host())
        command = *self.on(host), *ray_start(host, self.head, cpus, gpus, self.bin), *flags.split()
        self.rays[host] = ray = self._launcher.start(*command, env=self.env | (env or {}))
        ray.close = ray.kill_family  # asked nicely, it takes half a minute
        ray.wait_for_output("--block")
        return host

    def add_store(self):
        """Returns the URL of a Valkey on the head."""
        require_program("valkey-server")
        flags = [
            "--bind",
            self.head.address,
            "--port",
            7380,
            "--protected-mode",
            "no",
            "--save",
            "",
        ]
        server = self._launcher.start(*self.head.prefix, "valkey-server", *flags)
        server.wait_for_output("Ready to accept")
        return f"redis://{self.head.address}:7380"

    def on(self, host):
        """A command prefix: beside that host's raylet."""
        return beside_raylet(host, self._launcher.folder)

    def kill_node(self, host):
        self.rays[host].kill_family()

    def serve(self, *models, flags=(), env=None, **sections):
        served = self._launcher.serve(
            *("-c", self._launcher.file(*models, **sections), "--ray-address", self.address),
            *("--host", "0.0.0.0", "--no-auth", *flags),
            prefix=self.on(self.head),
            env=self.env | {"WARMGATE_CLUSTER_TOKEN": TOKEN} | (env or {}),
            ports=(8000, 8001),
            program=self.bin / "warmgate",
            # Ray's workers would take the clone's metadata for that of another installed release.
            cwd=None if self.bin == BIN else self._launcher.folder,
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
        """The bundles of each placement group that has been granted."""
        groups = self.ask_ray("list(ray.util.placement_group_table().values())")
        return [list(g["bundles"].values()) for g in groups if g["state"] == "CREATED"]

    def http(self, host, path, body=None, port=8000, **options):
        with self.head.entered():
            return http(f"http://{host.address}:{port}{path}", body, **options)

    def until_ready(self, *hosts):
        for host in hosts or self.hosts:
            wait_for(lambda host=host: self.http(host, "/readyz")[0] == 200)

    def warmgates_processes(self):
        return warmgates_processes(list(self.rays.values()))


def given_to(part):
    """The flags and the environment of a running engine."""
    process = psutil.Process(part["pid"])
    return parse_flags(process.cmdline()[4:]), process.environ()
