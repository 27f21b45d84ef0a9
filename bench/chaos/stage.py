"""Three hosts, each with a raylet and a sidecar gateway, and a controller on the first."""

import contextlib
import os
import re
import subprocess
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from warmgate.routing.protocol.secrets import key_hash
from warmgate.routing.protocol.status import ReplicaStatus, Status

from ..family import Family
from ..hosts import Host, Network
from ..ray_hosts import (
    BIN,
    RAY_PORT,
    beside_raylet,
    ray_environment,
    ray_start,
    warmgates_processes,
)

T = TypeVar("T")
_TOKEN = "chaos"
NAMES = ["plain", "alias", "tuned", "split", "split", "canary", "experts"]  # that clients ask for
SLEEPERS = ["early", "midday", "late"]  # they share two cards, and are asked for in turn
ADAPTERS = {"tuned": "plain"}
TENANTS: dict[str, dict[str, Any]] = {  # each one's key is its name
    "admin": {"admin": True, "priority": "high"},
    "private": {"private_cache": True, "weight": 2, "limits": {"requests_per_minute": 10**5}},
    "batch": {"priority": "low", "limits": {"tokens_per_day": 10**9, "concurrent_requests": 999}},
}


class Stage:
    """Make and use it on the first host: inside `head.entered()`."""

    def __init__(self, network: Network, folder: Path) -> None:
        self.hosts = [network.host() for _ in range(3)]
        self.head = self.hosts[0]
        self.folder = folder
        sim = {"source": "sim", "engine": "sim", "gpu": 0}
        experts = {"enable_expert_parallel": True}
        self.models: dict[str, dict[str, Any]] = {
            "plain": sim | {"replicas": 3, "aliases": ["alias"], "adapters": {"tuned": "a/b"}},
            "split": sim | {"replicas": 3, "pipeline_parallel": 2, "cpus": 1},
            "experts": sim | {"replicas": 2, "data_parallel": 2, "engine_args": experts},
        }
        self.rays: dict[Host, Family] = {}
        self.gateways: dict[Host, Family] = {}
        self._started: list[Family] = []
        self._old_rays: list[Family] = []
        self._of_the_head: dict[str, str] = {}
        self._env = ray_environment(folder) | {
            "WARMGATE_CLUSTER_TOKEN": _TOKEN,
            "XDG_STATE_HOME": str(folder),
        }

    def start(self, store: str | None) -> None:
        self._start_store(store or "redis-server", 7380)  # For usage and responses.
        if store:
            self._start_store(store, 7379)
            self._of_the_head = {"RAY_REDIS_ADDRESS": f"{self.head.address}:7379"}
        self.write_file()
        for host in self.hosts:
            self.start_ray(host)
            self.start_gateway(host)
        self.start_controller()
        self.until_whole()

    def _start_store(self, program: str, port: int) -> None:
        line = f"{program} --port {port} --bind {self.head.address} --protected-mode no"
        self._run(self.head, "store", *line.split(), "--save", "", "--dir", self.folder)

    def close(self) -> None:
        for started in self._started:
            started.kill_family()

    def start_ray(self, host: Host) -> None:
        # With this file, a head would take the other hosts' raylets for a sign that it runs.
        (self.folder / f"ray-{host.address}/ray_current_cluster").unlink(missing_ok=True)
        command, env = ray_start(host, self.head, 16, int(host is not self.head)), self._of_the_head
        ray = self._run(host, "ray", *command, env=env if host is self.head else {})
        self.rays[host] = ray
        self._old_rays.append(ray)
        self.until(lambda: "--block" in ray.output or ray.process.poll() is not None)

    def start_gateway(self, host: Host) -> None:
        line = f"gateway --controller http://{self.head.address}:8001 --host 0.0.0.0 --no-auth"
        self.gateways[host] = self._run(host, "gateway", BIN / "warmgate", *line.split())

    def start_controller(self) -> None:
        line = f"serve --no-gateways --ray-address {self.head.address}:{RAY_PORT} -c"
        command = BIN / "warmgate", *line.split(), self.folder / "warmgate.yaml"
        self.controller = self._run(self.head, "controller", *command)

    def revive(self) -> None:
        """What systemd or Kubernetes would do."""
        for host, ray in self.rays.items():
            if ray.process.poll() is not None:
                self.start_ray(host)

    def write_file(self) -> None:
        models = [{"name": name, **model} for name, model in self.models.items()]
        asleep = {"source": "sim", "engine": "sim", "gpu": 1, "replicas": {"min": 0, "max": 1}}
        models += [{"name": name, **asleep} for name in SLEEPERS]
        file = {
            "models": models,
            "routes": [{"name": "canary", "to": {"plain": 4, "split": 1}, "fallback": ["plain"]}],
            "tenants": [{"name": n, "keys": [key_hash(n)], **t} for n, t in TENANTS.items()],
            "responses": {"keep_days": 1},
            "store": f"redis://{self.head.address}:7380",
        }
        (self.folder / "warmgate.yaml").write_text(yaml.safe_dump(file))

    def command(self, *words: str) -> None:
        environment = os.environ | self._env
        subprocess.run([BIN / "warmgate", *words], env=environment, check=True, capture_output=True)

    def get(self, host: Host, port: int, path: str, put: bytes | None = None) -> bytes | None:
        key = "admin" if port == 8000 else _TOKEN
        url, headers = f"http://{host.address}:{port}{path}", {"Authorization": f"Bearer {key}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(url, put, headers, method="PUT" if put else "GET")
        with contextlib.suppress(OSError), opener.open(request, timeout=3) as reply:
            return bytes(reply.read())
        return None

    def status(self) -> Status:
        """Without the sleepers, which come and go by themselves."""
        page = self.get(self.head, 8001, "/status")
        status = msgspec.json.decode(page, type=Status) if page else Status([], [])
        status.replicas = [one for one in status.replicas if one.model in self.models]
        status.models = [one for one in status.models if one.name in self.models]
        return status

    def replicas(self) -> list[ReplicaStatus]:
        return self.status().replicas

    def is_in_rotation(self, replica: str, hosts: Sequence[Host]) -> bool:
        pages = (self.get(host, 8000, "/metrics") or b"" for host in hosts)
        ups = (
            x for page in pages for x in page.splitlines() if x.startswith(b"warmgate_replica_up")
        )
        up = re.compile(rb'replica="%b(\.\d+)?"} 1.0' % replica.encode())  # or a rank of it
        return any(map(up.search, ups))

    def is_whole(self) -> bool:
        self.revive()
        status, wanted = self.status(), sum(model["replicas"] for model in self.models.values())
        return (
            sum(node.ready and not node.reason and node.cpus > 0 for node in status.nodes) == 3
            and [model.state for model in status.models] == ["serving"] * len(self.models)
            and [(r.state, r.reason) for r in status.replicas] == [("ready", "")] * wanted
            and all(self.is_in_rotation(r.id, [h]) for r in status.replicas for h in self.hosts)
        )

    def is_spread(self) -> bool:
        """Every host has as much of each model, so no replica is about to move."""
        held = Counter((r.model, part.node) for r in self.replicas() for part in r.parts)
        shares = {(model, count) for (model, _), count in held.items() if model != "experts"}
        return len(held) >= 8 and len(shares) == 2

    def until_whole(self) -> None:
        self.until(self.is_whole)

    def until(self, condition: Callable[[], T], period: float = 0.2) -> T:
        deadline = time.monotonic() + 240
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.controller.output[-4000:]}\n{self.status()}")
            time.sleep(period)
        return value

    def leftovers(self) -> list[str]:
        return warmgates_processes(self._old_rays)

    def _run(
        self, host: Host, name: str, *command: object, env: dict[str, str] | None = None
    ) -> Family:
        log = self.folder / f"{len(self._started):03}-{name}-{host.address}.log"
        prefix = beside_raylet(host, self.folder)
        self._started.append(Family([*prefix, *command], log, self._env | (env or {})))
        return self._started[-1]
